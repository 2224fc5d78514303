from labkit.lessons.task import Right, Wrong

ANSWERS = {
    "p3-sideways": [
        Wrong("out[row, column]", "out[column, row]", "out of range"),
    ],
    "p3-layout": [
        Right("particles.T.contiguous().T", "torch.stack(particles.unbind(1)).T"),
        Wrong(".T.contiguous().T", ".contiguous()", "sectors read: 128"),
        Wrong(".T.contiguous().T", ".T.contiguous().view(-1, 8)", "Wrong values"),
    ],
    "p3-pairs": [
        Right("np.int16(word)", "(((word & 0xFFFF) ^ 0x8000) - 0x8000)"),
        Wrong("np.int16(word)", "(word & 0xFFFF)", "Wrong values"),
        Wrong("np.int16(word)", "samples[2 * i]", "global reads by the busiest thread: 2"),
    ],
    "p3-transpose": [
        Wrong(
            ("left + y < columns and top + x < rows", "out[left + y, top + x] = tile[x, y]"),
            ("left + x < columns and top + y < rows", "out[left + x, top + y] = tile[y, x]"),
            "sectors written",
        ),
        Wrong(
            "left + y < columns and top + x < rows", "top + y < rows and left + x < columns", "out of range"
        ),
    ],
    "p3-banks": [
        Right(("(32, 33)", "tile[t, k]"), ("(32, 32)", "tile[t, (t + k) % 32]")),
        Wrong("(32, 33)", "(32, 34)", "bank conflicts: 32"),
        Wrong("tile[t, k]", "a[t, k]", "sectors read"),
    ],
    "p3-rainfall": [
        Wrong(
            "total += np.float32(days[station, k])",
            "out[station] = total + days[station, k]\n            total = np.float32(out[station])",
            "got 2048",
        ),
    ],
    "p3-stowaways": [
        Wrong("row[k], np.float32(0)", "row[k], 0", "float64:\n    value = max"),
        Wrong("total / np.float32(row.size)", "np.float32(total / row.size)", "float64:\n    return"),
    ],
    "p3-variance": [
        Wrong(("row[k] - first", "range(1, "), ("row[k]", "range("), "Wrong values"),
        Wrong(
            ("first = row[0]", "range(1, "),
            ("first = np.float32(0)\n    for value in row:\n        first += value / count", "range("),
            "global reads by the busiest thread: 48",
        ),
    ],
}
