from labkit.lessons.task import GAP, Right, Wrong

_MEANS = 'labkit.ops.segment_reduce(positions, offsets, "mean")'

ANSWERS = {
    "04-lookup": [
        Right(
            GAP,
            """
            i = cuda.grid(1)
            if i < x.size:
                table = tables[offsets[labels[i]] : offsets[labels[i] + 1]]
                position = min(max(x[i], 0), 1) * (table.size - 1)
                total = 0.0
                for k in range(table.size):
                    total += table[k] * max(0, 1 - abs(position - k))
                out[i] = total
            """,
        ),
        Wrong("i < x.size", "True", "out of range"),
        Wrong("min(int(position), last - 1)", "int(position)", "out of range"),
        Wrong(
            "tables[start + left], tables[start + left + 1]",
            "tables[left], tables[left + 1]",
            "Wrong values",
        ),
        Wrong("min(max(x[i], 0), 1)", "max(x[i], 0)", "Wrong values"),
        Wrong("if i < x.size:", "for i in range(x.size * (i == 0)):", "elements written"),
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
        Wrong("batch_index_from(offsets)", "batch_index_from(offsets.unique())", "Wrong values"),
    ],
    "04-fill": [
        Right(
            GAP,
            """
            r = cuda.grid(1)
            if r < len(rows):
                slot = offsets[r + 1]
                for value in rows[r, ::-1]:
                    if value > 0:
                        slot -= 1
                        out[slot] = value
            """,
        ),
        Wrong("r < rows.shape[0]", "True", "out of range"),
        Wrong("> 0", ">= 0", "write-write race"),
        Wrong("out[slot]", "out[offsets[r] + k]", "The tracer found"),
        Wrong("range(rows.shape[1])", "range(rows.shape[1] - 1, -1, -1)", "Wrong values"),
        Wrong("if r < rows.shape[0]:", "for r in range(len(rows) * (r == 0)):", "elements written"),
    ],
    "04-energy": [
        Right(
            GAP,
            """
            total = 0.0
            for j, other in enumerate(atoms):
                if j != i:
                    x, y, z = atoms[i, 0] - other[0], atoms[i, 1] - other[1], atoms[i, 2] - other[2]
                    r = (x * x + y * y + z * z) ** 0.5
                    total += 4 * (r**-12 - r**-6)
            cuda.atomic.add(energy, 0, total / 2)
            """,
        ),
        Wrong("cuda.atomic.add(energy, 0, share)", "energy[0] += share", "race"),
        Wrong("range(3)", "range(2)", "Wrong values"),
        Wrong("share += 4 * s * (s - 1)", "cuda.atomic.add(energy, 0, 4 * s * (s - 1))", "global writes"),
        Wrong(
            "for j in range(i):",
            "for k in range(len(atoms) ** 2 * (i == 0)):\n"
            "            i, j = divmod(k, len(atoms))\n"
            "            if j >= i:\n"
            "                continue",
            "global reads",
        ),
    ],
}
