from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "09-surface": [
        Right(
            GAP,
            """
            return labkit.op(
                outputs=lambda d: (0 * d.detach(), torch.full((len(d),), -1)),
                grid=lambda d: (len(d), 1),
            )(surface_kernel)
            """,
        ),
        Wrong("zeros_like", "empty_like", "never written"),
        Right(", grid=grid", ""),
        Wrong("math.ceil(len(density) / 128)", "len(density) // 128 or 1", "Only 256 threads ran"),
        Wrong("-1, dtype", "0, dtype", "Wrong values in stop"),
        Wrong("math.ceil(len(density) / 128)", "density.numel() // 128 + 1", "one for each ray"),
    ],
    "09-shares": [
        Right(
            (
                "total = 0.0",
                "total += 1 - math.exp(-density[r, k])",
                "(1 - math.exp(-density[r, k])) / total",
            ),
            (
                "total = float(density.shape[1])",
                "total -= math.exp(-density[r, k])",
                "-math.expm1(-density[r, k]) / total",
            ),
        ),
        Wrong(
            "out[r, k] = (1 - math.exp(-density[r, k])) / total",
            "out[r, k] = 1 - math.exp(-density[r, k])\n            out[r, k] /= total",
            "reads of out",
        ),
    ],
    "09-shadow": [
        Right(
            GAP,
            """
            product = grad[r]
            for k in range(steps - 1, -1, -1):
                grad_passes[r, k] = product
                product *= passes[r, k]
            product = 1
            for k in range(1, steps):
                product *= passes[r, k - 1]
                grad_passes[r, k] *= product
            """,
        ),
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
        Wrong(
            GAP,
            """
            product, walls = grad[r], 0
            for sample in passes[r]:
                product, walls = product * (sample or 1), walls + (sample == 0)
            for k, sample in enumerate(passes[r]):
                grad_passes[r, k] = product / (sample or 1) if walls == (sample == 0) else 0
            """,
            "it divides",
        ),
    ],
}
