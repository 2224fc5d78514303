from labkit.lessons.task import Right, Wrong

ANSWERS = {
    "p1-mirror": [
        Right("x.size - 1 - i", "-1 - i"),
        Wrong("x.size - 1 - i", "x.size - i", "out of range"),
        Wrong("x.size - 1 - i", "-i", "wraps round"),
    ],
    "p1-changes": [
        Wrong("out.size", "x.size", "out of range"),
        Wrong("cuda.grid(1)", "cuda.threadIdx.x", "race"),
    ],
    "p1-clip": [
        Wrong("x.size, threads", "x.size, cuda.blockDim.x", "race"),
        Wrong(
            "for i in range(first, x.size, threads):",
            "share = -(-x.size // threads)\n"
            "    for i in range(first * share, min(x.size, (first + 1) * share)):",
            "sectors written",
        ),
    ],
    "p1-distances": [
        Wrong("column, row =", "row, column =", "never written"),
        Wrong(" and column < wells.size", "", "out of range"),
    ],
    "p1-spread": [
        Wrong("max(r - 1, 0)", "r - 1", "wraps round"),
        Wrong("min(c + 1, columns - 1)", "min(c + 1, columns)", "out of range"),
    ],
    "p1-flip": [
        Right("x.size // 2", "(x.size + 1) // 2"),
        Wrong("x.size // 2", "x.size", "race"),
        Wrong("i < x.size // 2", "i <= x.size // 2", "race"),
    ],
    "p1-bills": [
        Wrong(
            ("total = 0.0", "total +=", "        out[row] = total"),
            ("out[row] = 0", "out[row] +=", ""),
            "global writes by the busiest thread: 10",
        ),
        Wrong("range(prices.size)", "range(out.size)", "Wrong values"),
    ],
    "p1-tally": [
        Wrong("cuda.atomic.add(counts, int(x[i]), 1)", "counts[int(x[i])] += 1", "race"),
        Wrong("0 <= x[i]", "0 <= int(x[i])", "Wrong values"),
        Wrong("counts, int(x[i]), 1", "counts[int(x[i])], 1", "the array and the index"),
    ],
}
