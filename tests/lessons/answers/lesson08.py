from labkit.lessons.task import GAP, Right, Wrong

_READ = "total = tile[0]\n    cuda.syncthreads()"

ANSWERS = {
    "08-twice": [
        Right(
            "for half in (4, 2, 1):",
            "cuda.syncthreads()  # One too many does no harm.\n    for half in (4, 2, 1):",
        ),
        Right((_READ, "tile[t] = value"), ("total = tile[0]", "cuda.syncthreads()\n    tile[t] = value")),
        Wrong(_READ, "cuda.syncthreads()\n    total = tile[0]", "race"),
    ],
    "08-banks": [
        Right(
            ("tile = cuda.shared.array((2, 64), np.float32)", "sums, squares = tile[0], tile[1]"),
            ("sums = cuda.shared.array(64, np.float32)", "squares = cuda.shared.array(64, np.float32)"),
        ),
        Wrong("(2, 64)", "(64, 2)", "out of range"),
        Wrong("value, value * value", "value, value * x[t % x.size]", "global reads"),
        Wrong(("(2, 64)", "tile[0], tile[1]"), ("(64, 4)", "tile[:, 1], tile[:, 0]"), "bank conflicts"),
    ],
    "08-scan": [
        Right(
            GAP,
            """
            mine = value
            for other in range(31):
                theirs = cuda.shfl_sync(0xFFFFFFFF, mine, other)
                value += theirs if other < lane else 0
            """,
        ),
        Right("(1, 2, 4, 8, 16)", "(16, 8, 4, 2, 1)"),
        Wrong("lane >= reach", "True", "Wrong values"),
        Wrong(
            GAP,
            """
            for reach in (1, 2, 4, 8, 16):
                if lane >= reach:
                    value += cuda.shfl_up_sync(0xFFFFFFFF, value, reach)
            """,
            "line 7: value += cuda.shfl_up_sync",
        ),
        Wrong(
            GAP,
            """
            for k in range(min(lane, x.size)):
                value += x[k]
            """,
            "global reads",
        ),
        Wrong(
            GAP,
            """
            tile = cuda.shared.array(32, np.float32)
            tile[lane] = value
            cuda.syncthreads()
            for k in range(lane):
                value += tile[k]
            """,
            "over budget",
        ),
    ],
    "08-backward": [
        Right(
            GAP,
            """
            mine, share = range(start + t, end, 128), 0.0
            for i in mine:
                share += y[i] * grad[i]
            total = block_sum(share)
            for i in mine:
                grad_x[i] = y[i] * grad[i] - y[i] * total
            """,
        ),
        Wrong("    total = block_sum(total)\n", "", "Wrong values"),
        Wrong(
            "total = block_sum(total)",
            "if start + t < end:\n        total = block_sum(total)",
            "shfl_xor_sync",
        ),
        Wrong(
            ("range(start + t, end, cuda.blockDim.x):\n        total", "    total = block_sum(total)\n"),
            ("range(start, end):\n        total", ""),
            "global reads",
        ),
    ],
}
