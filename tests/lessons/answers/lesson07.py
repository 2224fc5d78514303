from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "07-sectors": [
        Right(
            "len({index * itemsize // 32 for index in indices})",
            "(torch.tensor(indices) // (32 // itemsize)).unique().numel()",
        ),
        Wrong("{index * itemsize // 32 for index in indices}", "indices", "gives 2 sectors, not 1"),
        Wrong(
            "len({index * itemsize // 32 for index in indices})",
            "itemsize",
            "gives 2 sectors, not 1",
        ),
    ],
    "07-coalesce": [
        Right(
            GAP,
            """
            for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
                row = table[int(x[i // channels] * len(table))]
                out[i // channels][i % channels] = row[i % channels]
            """,
        ),
        Wrong(
            ("n, c = divmod(cuda.grid(1), channels)", "n < count"),
            ("c, n = divmod(cuda.grid(1), count)", "c < channels"),
            "sectors written: 256",
        ),
        Wrong("n < count", "True", "out of range"),
    ],
    "07-channels-last": [
        Right("movedim(1, -1).contiguous().movedim(-1, 1)", "clone(memory_format=torch.channels_last_3d)"),
        Wrong(".contiguous()", "", "120 elements apart"),
        Wrong(".movedim(-1, 1)", "", "Wrong values"),
        Wrong(".movedim(-1, 1)", ".view(grids.shape)", "Wrong values"),
    ],
}
