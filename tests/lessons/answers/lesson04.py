from labkit.lessons.task import Right, Wrong

_MEANS = 'labkit.ops.segment_reduce(positions, offsets, "mean")'

ANSWERS = {
    "04-lookup": [
        Wrong("i < x.size", "True", "out of range"),
        Wrong("min(int(position), last - 1)", "int(position)", "out of range"),
        Wrong(
            "tables[start + left], tables[start + left + 1]",
            "tables[left], tables[left + 1]",
            "Wrong values",
        ),
    ],
    "04-centre": [
        Right(
            "positions - means[labkit.batch_index_from(offsets)]",
            "labkit.ragged_vmap(lambda a: a - a.mean(0), ragged_output=True)(positions, offsets)",
        ),
        Wrong(_MEANS, "labkit.to_jagged(positions, offsets).mean(1)", "values are right, but backward fails"),
        Wrong('"mean"', '"sum"', "Wrong values"),
        Wrong("means[labkit", "means.detach()[labkit", "the gradient of positions"),
        Wrong(
            _MEANS,
            "torch.stack([atoms.mean(0) for atoms in positions.split(offsets.diff().tolist())])",
            "torch operations",
        ),
    ],
    "04-fill": [
        Wrong("r < rows.shape[0]", "True", "out of range"),
        Wrong("> 0", ">= 0", "write-write race"),
        Wrong("out[slot]", "out[offsets[r] + k]", "The tracer found"),
    ],
}
