from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "11-merge": [
        Right(
            GAP,
            """
            shares = (tops - tops.max() + totals.log()).softmax(0)
            return (shares[:, None] * mixed / totals[:, None]).sum(0)
            """,
        ),
        Right("torch.exp(tops - tops.max())", "tops.softmax(0)"),
        Wrong("tops - tops.max()", "tops", "Wrong values"),
        Wrong("tops.max()", "tops[0]", "Wrong values"),
        Wrong("tops.max()", "tops.max().clamp(min=0)", "Wrong values"),
        Wrong("shrink @ totals", "totals.sum()", "Wrong values"),
    ],
    "11-causal": [
        Right(
            GAP,
            """
            for block in range(cuda.blockIdx.x + 1):
                cuda.syncthreads()
                fetch(k, block * tile, keys)
                fetch(v, block * tile, values)
                cuda.syncthreads()
                for j in range(tile):
                    if block * tile + j <= i < len(q):
                        top, total = absorb(query, keys[j], values[j], top, total, mixed)
            """,
        ),
        Wrong("i + 1 - start", "tile", "Wrong values"),
        Wrong("mixed)\n        cuda.syncthreads()", "mixed)", "race"),
        Wrong("min(len(k), (cuda.blockIdx.x + 1) * tile)", "len(k)", "global reads in all"),
    ],
    "11-grouped": [
        Right(
            GAP,
            """
            by_place = q.view(len(k), -1, *q.shape[1:])
            return vmap(vmap(attend), (1, None, None), 1)(by_place, k, v).reshape(q.shape)
            """,
        ),
        Wrong(
            GAP,
            "return vmap(vmap(attend), (0, None, None))(q.unflatten(0, (-1, len(k))), k, v).flatten(0, 1)",
            "Wrong values",
        ),
        Wrong(
            "vmap(one_group)(groups, k, v).flatten(0, 1)",
            "torch.cat([*map(one_group, groups, k, v)])",
            "launches: 2",
        ),
        Wrong(
            GAP,
            "return vmap(attend)(q, *(each.repeat_interleave(len(q) // len(k), 0) for each in (k, v)))",
            "bytes allocated in all",
        ),
    ],
}
