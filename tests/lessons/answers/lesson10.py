from labkit.lessons.task import Wrong

ANSWERS = {
    "10-xray": [
        Wrong('"sum"', '"mean"', "Wrong values"),
        Wrong("return step * ops", "return ops", "Wrong values"),
        Wrong(
            'ops.segment_reduce(field(points), offsets, "sum")',
            "torch.stack([field(part).sum() for part in points.split(offsets.diff().tolist())])",
            "once a block",
        ),
    ],
    "10-first-above": [
        Wrong("ray < out.size", "True", "out of range"),
        Wrong("> level", ">= level", "Wrong values"),
        Wrong("break", "continue", "Wrong values"),
        Wrong("out[ray] = -1", "pass", "never"),
    ],
}
