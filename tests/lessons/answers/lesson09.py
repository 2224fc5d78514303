from labkit.lessons.task import Right, Wrong

ANSWERS = {
    "09-surface": [
        Wrong("zeros_like", "empty_like", "whatever was in memory"),
        Right(", grid=grid", ""),
        Wrong("math.ceil(len(density) / 128)", "len(density) // 128", "Wrong values"),
        Wrong("-1, dtype", "0, dtype", "Wrong values in stop"),
    ],
    "09-shares": [
        Wrong(
            "out[r, k] = (1 - math.exp(-density[r, k])) / total",
            "out[r, k] = 1 - math.exp(-density[r, k])\n            out[r, k] /= total",
            "reads its output `out` back",
        ),
    ],
    "09-shadow": [
        Wrong(
            ("grad[r] * in_front", "*= behind"),
            ("grad[r]", "*= in_front / passes[r, k]"),
            "got nan",
        ),
        Wrong(
            "grad_passes[r, k] *= behind\n            behind *= passes[r, k]",
            "for j in range(k + 1, steps):\n                grad_passes[r, k] *= passes[r, j]",
            "samples: 820",
        ),
    ],
}
