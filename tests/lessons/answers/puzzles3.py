from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "p3-sideways": [
        Right(
            "column, row = cuda.grid(2)",
            "block = 2 * cuda.blockIdx.y + cuda.blockIdx.x\n"
            "    place = 256 * block + 16 * cuda.threadIdx.y + cuda.threadIdx.x\n"
            "    row, column = divmod(place, image.shape[1])",
        ),
        Wrong("out[row, column]", "out[column, row]", "out of range"),
        Wrong("column, row = cuda.grid(2)", "column, row = cuda.grid(2)[::-1]", "over budget"),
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
        Right(
            GAP,
            """
            tile[x, y] = a[min(top + y, rows - 1), min(left + x, columns - 1)]
            cuda.syncthreads()
            corner = out[left:, top:]
            if y < corner.shape[0] and x < corner.shape[1]:
                corner[y, x] = tile[y, x]
            """,
        ),
        Wrong(
            ("left + y < columns and top + x < rows", "out[left + y, top + x] = tile[x, y]"),
            ("left + x < columns and top + y < rows", "out[left + x, top + y] = tile[y, x]"),
            "sectors written",
        ),
        Wrong(
            "left + y < columns and top + x < rows", "top + y < rows and left + x < columns", "out of range"
        ),
        Wrong("tile[x, y]", "a[top + x, left + y]", "sectors read"),
    ],
    "p3-banks": [
        Right(("(32, 33)", "tile[t, k]"), ("(32, 32)", "tile[t, (t + k) % 32]")),
        Wrong("(32, 33)", "(32, 34)", "bank conflicts: 32"),
        Wrong("tile[t, k]", "a[t, k]", "sectors read"),
    ],
    "p3-rainfall": [
        Right(
            ("total = np.float32(0)", "for k in range(days.shape[1]):", "np.float32(days[station, k])"),
            ("total = 0.0", "for day in days[station]:", "float(day)"),
        ),
        Wrong(
            "total += np.float32(days[station, k])",
            "out[station] = total + days[station, k]\n            total = np.float32(out[station])",
            "got 2048",
        ),
        Wrong("        out[station] = total", "            out[station] = total", "global writes"),
    ],
    "p3-stowaways": [
        Right(
            ("@cuda.jit(device=True)", "total += value * value", "math.sqrt(total"),
            (
                "@cuda.jit(device=True)\ndef root(x):\n    return math.sqrt(x) if cuda.grid(1) >= 0 else x\n"
                "@cuda.jit(device=True)",
                "total = cuda.fma(value, value, total)",
                "root(total",
            ),
        ),
        Wrong("row[k], np.float32(0)", "row[k], 0", "value = max"),
        Wrong("total / np.float32(row.size)", "np.float32(total / row.size)", "return math.sqrt"),
        Wrong(
            ("@cuda.jit(device=True)", "value * value"),
            (
                "@cuda.jit(device=True)\ndef square(x):\n    return np.float32(x**2.0)\n"
                "@cuda.jit(device=True)",
                "square(value)",
            ),
            "In square",
        ),
    ],
    "p3-variance": [
        Right(
            GAP,
            """
            middle = row[cuda.grid(1) % row.size]
            for value in row:
                total += value - middle
                squares = cuda.fma(value - middle, value - middle, squares)
            """,
        ),
        Wrong(("row[k] - first", "range(1, "), ("row[k]", "range("), "Wrong values"),
        Wrong(
            ("first = row[0]", "range(1, "),
            ("first = np.float32(0)\n    for value in row:\n        first += value / count", "range("),
            "global reads by the busiest thread: 48",
        ),
        Wrong(
            GAP,
            """
            for value in row:
                total += value * 1.0
                squares += value * 1.0 * value
            """,
            "in float64",
        ),
    ],
}
