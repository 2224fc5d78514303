from labkit.lessons.task import Right, Wrong

_EXPERT_LOOP = (
    "for label, weight in enumerate(weights):\n        chosen = labels == label\n"
    "        out[chosen] = x[chosen] @ weight"
)

ANSWERS = {
    "p4-axes": [
        Right(("(1, None))\n", "(None, 0))("), ("(None, 0))\n", "(1, None), out_dims=1)(")),
        Wrong(
            ("(1, None))\n", "(None, 0))("), ("(None, 0))\n", "(1, None))("), "shape [3, 5] instead of [5, 3]"
        ),
        Wrong(
            "vmap(each_signal, in_dims=(None, 0))(signals, tunes)",
            "torch.stack([each_signal(signals, tune) for tune in tunes])",
            "torch operations",
        ),
    ],
    "p4-any-axis": [
        Right(("in_dims[0], 0)", "x.shape), 0"), ("in_dims[0], 1)", "x.shape), 1")),
        Wrong("x.shape), 0", "x.shape), in_dims[0]", "has shape"),
        Wrong(("x.movedim(in_dims[0], 0)", "x.shape), 0"), ("x", "x.shape), in_dims[0]"), "Wrong values"),
        Wrong("Records.apply(x.flatten(0, 1))", "torch.stack([Records.apply(m) for m in x])", "launches: 25"),
    ],
    "p4-no-copies": [
        Wrong("expand(info.batch_size, -1)", "repeat(info.batch_size, 1)", "bytes held at once"),
        Wrong("x.movedim(axis, 0)", "x", "Wrong values"),
    ],
    "p4-clipping": [
        Right("each / lengths.clamp(min=1)", "each * (1 / lengths).clamp(max=1)"),
        Wrong("lengths.clamp(min=1)", "lengths", "Wrong values"),
        Wrong("each.norm(dim=1, keepdim=True)", "each.mean(0).norm()", "Wrong values"),
    ],
    "p4-lengths": [
        Wrong(" + 1", "", "Wrong values"),
        Wrong(" + 1).sqrt()", ").sqrt() + grads.norm(dim=1)", "Wrong values"),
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
    ],
    "p4-odometers": [
        Right("at_start.repeat_interleave(offsets.diff())", "at_start[labkit.batch_index_from(offsets)]"),
        Wrong("so_far[offsets[:-1]]", "legs.cumsum(0)[offsets[:-1] - 1]", "Wrong values"),
        Wrong(
            "so_far[1:] - at_start.repeat_interleave(offsets.diff())",
            "torch.cat([trip.cumsum(0) for trip in legs.split(offsets.diff().tolist())])",
            "torch operations",
        ),
    ],
    "p4-soft-best": [
        Right("split(2048)", "chunk(40)"),
        Wrong("keys.split(2048)", "keys[:50_000].split(2000)", "Wrong values"),
        Wrong("-torch.inf", "0.0", "Wrong values"),
        Wrong("split(2048)", "split(20_000)", "bytes held at once"),
        Wrong("split(2048)", "split(100)", "torch operations"),
    ],
}
