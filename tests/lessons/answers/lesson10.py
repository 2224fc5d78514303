from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "10-xray": [
        Right(
            GAP,
            """
            points, offsets = ops.sample_rays(*block.split(3, 1), -corner, corner, step)
            ids = labkit.batch_index_from(offsets)
            return block.new_zeros(len(block)).index_add(0, ids, step * field(points))
            """,
        ),
        Wrong('"sum"', '"mean"', "Wrong values"),
        Wrong("return step * ops", "return ops", "Wrong values"),
        Wrong(
            'ops.segment_reduce(field(points), offsets, "sum")',
            "torch.stack([field(part).sum() for part in points.split(offsets.diff().tolist())])",
            "once a block",
        ),
    ],
    "10-first-above": [
        Right(
            GAP,
            """
            if ray >= len(offsets) - 1:
                return
            j, end = offsets[ray], offsets[ray + 1]
            while j < end and values[j] <= level:
                j += 1
            out[ray] = j if j < end else -1
            """,
        ),
        Wrong("ray < out.size", "True", "out of range"),
        Wrong("> level", ">= level", "Wrong values"),
        Wrong("break", "continue", "Wrong values"),
        Wrong("out[ray] = -1", "pass", "never"),
        Wrong("if ray < out.size:", "for ray in range(out.size * (ray == 0)):", "elements written"),
    ],
}
