from labkit.lessons.task import Right, Wrong

_FILL = "tile[t] = x[i] if i < x.size else 0"
_ROUND = "cuda.syncthreads()\n        if t < half:"
_WAIT = "<= 1\n        cuda.syncthreads()"
_NORM = "gaps.norm(dim=2)"

ANSWERS = {
    "p5-pack": [
        Wrong("r * columns + c", "c * rows + r", "Wrong values"),
    ],
    "p5-block-sums": [
        Right(
            (_FILL, "t < half"),
            ("if i >= x.size:\n        return\n    tile[t] = x[i]", "t < half and i + half < x.size"),
        ),
        Wrong(_FILL, "tile[t] = x[min(i, x.size - 1)]", "Wrong values"),
    ],
    "p5-count": [
        Wrong(
            "    if i < x.size",
            "    if cuda.threadIdx.x == 0:\n        count[0] = 0\n    cuda.syncthreads()\n    if i < x.size",
            "race",
        ),
    ],
    "p5-shares": [
        Wrong(_ROUND, "if t < half:", "race"),
    ],
    "p5-crowding": [
        Right((_WAIT, "x.size, 8):"), ("<= 1", "x.size, 8):\n        cuda.syncthreads()")),
        Wrong(_WAIT, "<= 1\n    cuda.syncthreads()", "race"),
    ],
    "p5-distance": [
        Right(_NORM, "gaps.square().sum(2).clamp(min=1e-30).sqrt()"),
        Wrong(_NORM, "torch.where(gaps.any(2), gaps.square().sum(2).sqrt(), 0)", "got nan"),
        Wrong(_NORM, "(gaps.square().sum(2) + torch.eye(len(points))).sqrt().triu(1).mul(2)", "got nan"),
        Wrong(_NORM, "(gaps.square().sum(2) + 1e-6).sqrt()", "Wrong values"),
    ],
}
