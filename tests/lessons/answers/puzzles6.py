from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "p6-softmax": [
        Right(
            "x[row, lane] if lane < x.shape[1] else -math.inf", "x[row, lane] if lane < x.shape[1] else -1e30"
        ),
        Wrong("score - warp_max(score)", "score", "Wrong values"),
        Wrong("else -math.inf", "else 0.0", "Wrong values"),
        Wrong("    score = x", "    if lane >= x.shape[1]:\n        return\n    score = x", "shfl_xor_sync"),
        Wrong("= weight / total", "= weight / total + 0 * x[row, lane]", "global reads"),
    ],
    "p6-one-pass": [
        Right(
            GAP,
            """
            for c in range(lane, x.shape[1], 32):
                score = x[row, c]
                if score > top:
                    top, total = score, total * math.exp(top - score) + 1
                else:
                    total += math.exp(score - top)
            mine = top + math.log(total) if total else -math.inf
            top = warp_max(mine)
            total = warp_sum(math.exp(mine - top))
            if lane == 31:
                out[row] = top + math.log(total)
            """,
        ),
        Wrong("total * math.exp(top - highest)", "total", "Wrong values"),
        Wrong("top, total = -math.inf, 0.0", "top, total = 0.0, 0.0", "Wrong values"),
        Wrong(
            "    for c in",
            "    for c in range(lane, x.shape[1], 32):\n        top = max(top, x[row, c])\n    for c in",
            "global reads",
        ),
    ],
    "p6-layer-norm": [
        Right("value - mean if lane < width else 0.0", "np.float32(value - mean) * (lane < width)"),
        Wrong(" if lane < width else 0.0", "", "Wrong values"),
        Wrong(
            "warp_sum(centred * centred) / width", "warp_sum(value * value) / width - mean**2", "Wrong values"
        ),
        Wrong(" + 1e-5", "", "Wrong values"),
        Wrong("= centred * scale", "= (x[row, lane] - mean) * scale", "global reads"),
    ],
    "p6-norm-backward": [
        Right("(grad - shift - mine * stretch)", "(grad - (stretch * mine + shift))"),
        Wrong("warp_sum(grad) / width", "warp_sum(grad) / 32", "Wrong values"),
        Wrong("mine * stretch", "y[row, lane] * stretch", "global reads"),
    ],
    "p6-in-reverse": [
        Right(
            GAP,
            """
            grad_tile[t] = grad_y[i]
            cuda.syncthreads()
            grad_x[i] = grad_tile[t] + 2 * grad_tile[(t + 5) % 8]
            """,
        ),
        Wrong("(t + 3) % 8", "(t + 5) % 8", "Wrong values"),
        Wrong("grad\n    cuda.syncthreads()\n    grad_x", "grad\n    grad_x", "race"),
        Wrong("2 * grad", "2 * grad_y[i]", "global reads"),
        Wrong(
            GAP,
            """
            grad_x[i] = grad = grad_y[i]
            cuda.syncthreads()
            cuda.atomic.add(grad_x, i - t + (t + 3) % 8, 2 * grad)
            """,
            "global atomics",
        ),
    ],
    "p6-dropout": [
        Right(GAP, "out[r, c] = 0 if uniform(key[0], c + x.shape[1] * r) >= keep else x[r, c] * (1 / keep)"),
        Wrong("r * x.shape[1] + c", "c", "Wrong values"),
        Wrong("x[r, c] / keep", "x[r, c]", "Wrong values"),
        Wrong("out[r, c] = 0", "out[r, c] = 0 * x[r, c]", "reads of x"),
    ],
    "p6-pool": [
        Right(
            GAP,
            """
            for c in range(lane, out.size, 32):
                mean = 0.0
                for i in range(len(tokens)):
                    mean += tokens[i, c] / len(tokens)
                out[c] = mean
            """,
        ),
        Wrong("max(len(tokens), 1)", "len(tokens)", "Wrong values"),
        Wrong("lane, tokens.shape[1], 32", "lane, min(32, out.size), 32", "never written"),
        Wrong("lane, tokens.shape[1], 32", "2 * lane, min(2 * lane + 2, out.size)", "sectors read"),
    ],
    "p6-rotate": [
        Right(
            (
                "2 * i < x.size",
                "x[2 * i], x[2 * i + 1]",
                "angle[i]",
                "out[2 * i], out[2 * i + 1] = a * cos - b * sin, b * cos + a * sin",
            ),
            (
                "i < x.size",
                "x[i], x[i ^ 1]",
                "angle[i // 2]",
                "out[i] = a * cos + (2 * (i % 2) - 1) * b * sin",
            ),
        ),
        Wrong(
            ("cuda.grid(1)", "2 * i < x.size"),
            ("cuda.grid(1) // 2", "cuda.laneid % 2 == 0 and 2 * i < x.size"),
            "divergent branches",
        ),
        Wrong("math.sin(turn)", "math.sin(angle[i])", "global reads"),
    ],
}
