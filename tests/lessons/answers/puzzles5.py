from labkit.lessons.task import Right, Wrong

_FILL = "tile[t] = x[i] if i < x.size else 0"
_ROUND = "cuda.syncthreads()\n        if t < half:"
_WAIT = "<= 1\n        cuda.syncthreads()"
_NORM = "gaps.norm(dim=2)"

ANSWERS = {
    "p5-pack": [
        Right(("r * columns + c", "] = image[r, c]"), ("r * columns :][c", "] = image[r][c]")),
        Wrong("r * columns + c", "c * rows + r", "Wrong values"),
        Wrong(
            "out[r * columns + c] = image[r, c]",
            "out[r * columns + c] = 0\n        out[r * columns + c] += image[r, c]",
            "global writes",
        ),
    ],
    "p5-block-sums": [
        Right(
            (_FILL, "t < half"),
            ("if i >= x.size:\n        return\n    tile[t] = x[i]", "t < half and i + half < x.size"),
        ),
        Wrong(_FILL, "tile[t] = x[min(i, x.size - 1)]", "Wrong values"),
        Wrong(
            "cuda.syncthreads()\n        if t < half:",
            "if t < 2 * half:\n            cuda.syncthreads()\n        if t < half:",
            "barrier",
        ),
        Wrong("tile[t] += tile[t + half]", "tile[t] += tile[t + half] + 0 * tile[t] * x[0]", "over budget"),
    ],
    "p5-count": [
        Right(
            ("if i < x.size and x[i] > limit:", "0, 1)"),
            (
                "ours = cuda.syncthreads_count(int(i < x.size and x[i] > limit))\n"
                "    if cuda.threadIdx.x == 0:",
                "0, ours)",
            ),
        ),
        Wrong(
            "    if i < x.size",
            "    if cuda.threadIdx.x == 0:\n        count[0] = 0\n    cuda.syncthreads()\n    if i < x.size",
            "race",
        ),
        Wrong(
            "if i < x.size and x[i] > limit:\n        cuda.atomic.add(count, 0, 1)",
            "for value in x[: x.size * (i == 0)]:\n        count[0] += value > limit",
            "global reads",
        ),
    ],
    "p5-shares": [
        Right(
            (
                "cuda.syncthreads()\n        if t < half:\n            tile[t] += tile[t + half]\n"
                "    cuda.syncthreads()",
                "tile[t] = value",
            ),
            (
                "if t < half:\n            tile[t] += tile[t + half]\n        cuda.syncthreads()",
                "tile[t] = value\n    cuda.syncthreads()",
            ),
        ),
        Wrong(_ROUND, "if t < half:", "race"),
        Wrong("value / tile[0]", "x[row, t] * tile[0] / tile[0] ** 2", "over budget"),
    ],
    "p5-crowding": [
        Right((_WAIT, "x.size, 8):"), ("<= 1", "x.size, 8):\n        cuda.syncthreads()")),
        Wrong(_WAIT, "<= 1\n    cuda.syncthreads()", "race"),
        Wrong("tile[k] - mine", "x[start + k] - mine", "global reads"),
        Wrong("x.size, 8):", "x.size, 8):\n        cuda.syncthreads()", "barriers: 9"),
    ],
    "p5-distance": [
        Right(_NORM, "gaps.square().sum(2).clamp(min=1e-30).sqrt()"),
        Wrong(_NORM, "torch.where(gaps.any(2), gaps.square().sum(2).sqrt(), 0)", "got nan"),
        Wrong(_NORM, "(gaps.square().sum(2) + torch.eye(len(points))).sqrt().triu(1).mul(2)", "got nan"),
        Wrong(_NORM, "(gaps.square().sum(2) + 1e-6).sqrt()", "Wrong values"),
        Wrong("gaps.norm(dim=2).sum()", "sum(row.norm(dim=1).sum() for row in gaps)", "torch operations"),
    ],
}
