from labkit.lessons.task import GAP, Right, Wrong

_EXPERT_LOOP = (
    "for label, weight in enumerate(weights):\n        chosen = labels == label\n"
    "        out[chosen] = x[chosen] @ weight"
)

ANSWERS = {
    "p4-axes": [
        Right(("(1, None))\n", "(None, 0))("), ("(None, 0))\n", "(1, None), out_dims=1)(")),
        Wrong(("(1, None))\n", "(None, 0))("), ("(None, 0))\n", "(1, None))("), "Wrong values"),
        Wrong(
            "vmap(each_signal, in_dims=(None, 0))(signals, tunes)",
            "torch.stack([each_signal(signals, tune) for tune in tunes])",
            "torch operations",
        ),
        Wrong(GAP, "return tunes @ signals / signals.norm(dim=0)", "never calls match"),
    ],
    "p4-any-axis": [
        Right(("in_dims[0], 0)", "x.shape), 0"), ("in_dims[0], 1)", "x.shape), 1")),
        Wrong("x.shape), 0", "x.shape), in_dims[0]", "has shape"),
        Wrong(("x.movedim(in_dims[0], 0)", "x.shape), 0"), ("x", "x.shape), in_dims[0]"), "Wrong values"),
        Wrong("Records.apply(x.flatten(0, 1))", "torch.stack([Records.apply(m) for m in x])", "launches: 25"),
        Wrong(
            "Records.apply(x.flatten(0, 1))",
            "UnbatchedRecords.apply(x.flatten(0, 1))",
            "does not have vmap support",
        ),
    ],
    "p4-no-copies": [
        Right(
            GAP,
            """
            pairs = zip((a, b), in_dims)
            rows = [x[None] if axis is None else x.T if axis else x for x, axis in pairs]
            return Gap.apply(*torch.broadcast_tensors(*rows)), 0
            """,
        ),
        Wrong("expand(info.batch_size, -1)", "repeat(info.batch_size, 1)", "bytes held at once"),
        Wrong("x.movedim(axis, 0)", "x", "Wrong values"),
        Wrong(
            "Gap.apply(rows(a, in_dims[0]), rows(b, in_dims[1]))",
            "torch.stack(list(map(Gap.apply, rows(a, in_dims[0]), rows(b, in_dims[1]))))",
            "launches: 200",
        ),
    ],
    "p4-clipping": [
        Right("each / lengths.clamp(min=1)", "each * (1 / lengths).clamp(max=1)"),
        Wrong("lengths.clamp(min=1)", "lengths", "Wrong values"),
        Wrong("each.norm(dim=1, keepdim=True)", "each.mean(0).norm()", "Wrong values"),
        Wrong(
            "vmap(grad(loss), in_dims=(None, 0, 0))(w, xs, ys)",
            "torch.stack([grad(loss)(w, x, y) for x, y in zip(xs, ys)])",
            "torch operations",
        ),
    ],
    "p4-lengths": [
        Right(
            "grads.norm(dim=1) * (xs.square().sum(1) + 1).sqrt()",
            "vmap(lambda x, g: (g @ g * (x @ x) + g @ g) ** 0.5)(xs, grads)",
        ),
        Wrong(" + 1", "", "Wrong values"),
        Wrong(" + 1).sqrt()", ").sqrt() + grads.norm(dim=1)", "Wrong values"),
        Wrong(
            "grads.norm(dim=1) * (xs.square().sum(1) + 1).sqrt()",
            "torch.stack([g.norm() * (x @ x + 1).sqrt() for x, g in zip(xs, grads)])",
            "torch operations",
        ),
        Wrong(
            "grads.norm(dim=1) * (xs.square().sum(1) + 1).sqrt()",
            "(grads[:, None] * torch.cat([xs, xs[:, :1] ** 0], 1)[..., None]).norm(dim=(1, 2))",
            "bytes held",
        ),
    ],
    "p4-experts": [
        Right(
            f"out = torch.empty_like(x)\n    {_EXPERT_LOOP}",
            "branches = [lambda row, weight=weight: row @ weight for weight in weights]\n"
            "    out = vmap(lambda label, row: labkit.switch(label, branches, row))(labels, x)",
        ),
        Wrong(_EXPERT_LOOP, "out = vmap(torch.matmul)(x, weights[labels])", "bytes allocated"),
        Wrong(
            "out[chosen] = x[chosen] @ weight",
            "out = (x @ weight).where(chosen[:, None], out)",
            "bytes allocated",
        ),
        Wrong("@ weight\n", "@ weight.T\n", "Wrong values"),
        Wrong(
            GAP,
            "return torch.stack([row @ weights[label] for row, label in zip(x, labels)])",
            "torch operations",
        ),
        Wrong("@ weight\n", "@ weight.detach()\n", "No gradient reaches weights"),
    ],
    "p4-odometers": [
        Right(
            GAP, "return labkit.ragged_vmap(lambda trip: trip.cumsum(0), ragged_output=True)(legs, offsets)"
        ),
        Right("at_start.repeat_interleave(offsets.diff())", "at_start[labkit.batch_index_from(offsets)]"),
        Wrong("so_far[offsets[:-1]]", "legs.cumsum(0)[offsets[:-1] - 1]", "Wrong values"),
        Wrong(
            "so_far[1:] - at_start.repeat_interleave(offsets.diff())",
            "torch.cat([trip.cumsum(0) for trip in legs.split(offsets.diff().tolist())])",
            "torch operations",
        ),
        Wrong("so_far[offsets[:-1]]", "so_far.detach()[offsets[:-1]]", "the gradient of legs"),
        Wrong(
            GAP,
            """
            real = torch.arange(offsets.diff().max()) < offsets.diff()[:, None]
            return legs.new_zeros(real.shape).masked_scatter(real, legs).cumsum(1)[real]
            """,
            "bytes held",
        ),
    ],
    "p4-soft-best": [
        Right(
            GAP,
            "return torch.stack([(part @ queries.T).logsumexp(0) for part in keys.split(2000)]).logsumexp(0)",
        ),
        Right("split(2048)", "chunk(40)"),
        Wrong("keys.split(2048)", "keys[:50_000].split(2000)", "Wrong values"),
        Wrong("-torch.inf", "0.0", "Wrong values"),
        Wrong("split(2048)", "split(20_000)", "bytes held at once"),
        Wrong("split(2048)", "split(100)", "torch operations"),
        Wrong("(queries @ part.T).logsumexp(1)", "(queries @ part.T).exp().sum(1).log()", "got inf"),
    ],
}
