from labkit.lessons.task import GAP, Right, Wrong

_CHECKPOINTED = "checkpoint(dense_lookup, table, b, use_reentrant=False)"

ANSWERS = {
    "05-neighbour": [
        Right("(block[:, None] - points).square().sum(-1)", "torch.cdist(block, points)"),
        Wrong("diagonal(start)", "diagonal()", "Wrong values"),
        Wrong(
            "squared.diagonal(start).fill_(torch.inf)",
            "squared[squared == 0] = torch.inf",
            "Wrong values",
        ),
        Wrong("len(points), block_size)", "max(1, len(points) - block_size + 1), block_size)", "shape"),
        Wrong("results = []", "results, block_size = [], len(points)", "bytes held at once"),
    ],
    "05-streamed": [
        Right(
            GAP,
            """
            parts = [torch.cdist(rows, block).square().neg().exp().sum(1) for block in data.split(block_size)]
            return sum(parts) / len(data)
            """,
        ),
        Wrong((".sum(1)", "len(data)"), (".mean(1)", "len(data.split(block_size))"), "Wrong values"),
        Wrong("data.split(block_size)", "[data]", "bytes held at once"),
    ],
    "05-backward": [
        Right(
            GAP,
            """
            from labkit import chunked_vmap
            return chunked_vmap(lambda one: dense_lookup(table, one[None])[0], chunk_size=block_size)(x)
            """,
        ),
        Wrong("=False", "=True", "values are right, but backward fails"),
        Wrong(_CHECKPOINTED, "dense_lookup(table, b)", "bytes held at once"),
        Wrong("x.split(block_size)", "[x]", "bytes held at once"),
        Wrong(_CHECKPOINTED, "dense_lookup(table, b.detach())", "No gradient reaches x"),
        Wrong("dense_lookup, table, b,", "dense_lookup, table.detach(), b,", "No gradient reaches table"),
        Wrong(GAP, "return lookup(table, x, block_size)", "never calls dense_lookup"),
    ],
}
