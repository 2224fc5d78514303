from labkit.lessons.task import Right, Wrong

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
        Wrong((".sum(1)", "len(data)"), (".mean(1)", "len(data.split(block_size))"), "Wrong values"),
        Wrong("data.split(block_size)", "[data]", "bytes held at once"),
    ],
    "05-backward": [
        Wrong("=False", "=True", "values are right, but backward fails"),
        Wrong(_CHECKPOINTED, "dense_lookup(table, b)", "bytes held at once"),
        Wrong("x.split(block_size)", "[x]", "bytes held at once"),
        Wrong(_CHECKPOINTED, "dense_lookup(table, b.detach())", "No gradient reaches x"),
    ],
}
