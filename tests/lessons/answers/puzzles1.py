from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "p1-mirror": [
        Right(GAP, "out[::-1][i] = x[i]"),
        Right("x.size - 1 - i", "-1 - i"),
        Wrong("x.size - 1 - i", "x.size - i", "out of range"),
        Wrong("x.size - 1 - i", "-i", "wraps round"),
        Wrong(GAP, "for j in range(x.size * (i == 0)):\n    out[j] = x[-1 - j]", "global reads"),
    ],
    "p1-changes": [
        Right(
            GAP,
            """
            i = cuda.blockIdx.x * 8 + cuda.threadIdx.x + 1
            if i >= len(x):
                return
            out[i - 1] = x[i] - x[i - 1]
            """,
        ),
        Wrong("out.size", "x.size", "out of range"),
        Wrong("cuda.grid(1)", "cuda.threadIdx.x", "race"),
        Wrong("if i < out.size:", "for i in range(out.size * (i == 0)):", "global reads"),
    ],
    "p1-clip": [
        Right(
            GAP,
            """
            while first < len(out):
                value = x[first]
                out[first] = limit if value > limit else -limit if value < -limit else value
                first += threads
            """,
        ),
        Wrong("x.size, threads", "x.size, cuda.blockDim.x", "race"),
        Wrong(
            "for i in range(first, x.size, threads):",
            "share = -(-x.size // threads)\n"
            "    for i in range(first * share, min(x.size, (first + 1) * share)):",
            "sectors written",
        ),
        Wrong(
            "out[i] = min(max(x[i], -limit), limit)",
            "out[i] = max(x[i], -limit)\n        out[i] = min(out[i], limit)",
            "global writes",
        ),
    ],
    "p1-distances": [
        Right(
            GAP,
            """
            x, y = cuda.grid(2)
            if y >= out.shape[0] or x >= out.shape[1]:
                return
            gap = wells[x] - towns[y]
            out[y][x] = max(gap, -gap)
            """,
        ),
        Wrong("column, row =", "row, column =", "never written"),
        Wrong(" and column < wells.size", "", "out of range"),
        Wrong(
            "abs(towns[row] - wells[column])",
            "max(towns[row] - wells[column], wells[column] - towns[row])",
            "global reads",
        ),
    ],
    "p1-spread": [
        Right(
            GAP,
            """
            own, total = heat[r, c], 0.0
            for y, x in ((r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1)):
                total += heat[y, x] if 0 <= y < rows and 0 <= x < columns else own
            out[r, c] = total / 4
            """,
        ),
        Wrong("max(r - 1, 0)", "r - 1", "wraps round"),
        Wrong("min(c + 1, columns - 1)", "min(c + 1, columns)", "out of range"),
        Wrong("total / 4", "heat[r, c] + (total - 4 * heat[r, c]) / 4", "global reads"),
    ],
    "p1-flip": [
        Right(
            GAP,
            """
            if x.size - 1 - i < i < x.size:
                mine = x[i]
                x[i] = x[-1 - i]
                x[-1 - i] = mine
            """,
        ),
        Right("x.size // 2", "(x.size + 1) // 2"),
        Wrong("x.size // 2", "x.size", "race"),
        Wrong("i < x.size // 2", "i <= x.size // 2", "race"),
        Wrong("if i < x.size // 2:", "for i in range(x.size // 2 * (i == 0)):", "global writes"),
    ],
    "p1-bills": [
        Right(
            GAP,
            """
            if row >= len(baskets):
                return
            total = 0.0
            for amount, price in zip(baskets[row], prices):
                total += amount * price
            out[row] = total
            """,
        ),
        Wrong(
            ("total = 0.0", "total +=", "        out[row] = total"),
            ("out[row] = 0", "out[row] +=", ""),
            "global writes by the busiest thread: 10",
        ),
        Wrong("range(prices.size)", "range(out.size)", "out of range"),
        Wrong(
            "total += baskets[row, k] * prices[k]",
            "total += baskets[row, k] * prices[k] if baskets[row, k] else 0",
            "global reads",
        ),
    ],
    "p1-tally": [
        Right(
            GAP,
            """
            value = x[i] if i < x.size else -1
            for b in range(counts.size):
                if b <= value < b + 1:
                    cuda.atomic.add(counts, b, 1)
            """,
        ),
        Wrong("cuda.atomic.add(counts, int(x[i]), 1)", "counts[int(x[i])] += 1", "race"),
        Wrong("0 <= x[i]", "0 <= int(x[i])", "Wrong values"),
        Wrong("counts, int(x[i]), 1", "counts[int(x[i])], 1", "the array and the index"),
        Wrong(
            GAP,
            """
            for b in range(counts.size * (i < x.size)):
                cuda.atomic.add(counts, b, int(b <= x[i] < b + 1))
            """,
            "over budget",
        ),
    ],
}
