from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "p2-rotate": [
        Right(
            GAP,
            """
            incoming = x[(t - shift) % len(x)]
            cuda.syncthreads()
            x[t] = incoming
            """,
        ),
        Wrong("    cuda.syncthreads()\n", "", "race"),
        Wrong("t + shift", "t - shift", "Wrong values"),
        Wrong("value = x[t]", "cuda.syncthreads()\n    value = max(x[t], x[t])", "over budget"),
    ],
    "p2-places": [
        Right(
            GAP,
            """
            mine = scores[row, t] if t < players else -math.inf
            tile[t] = mine
            cuda.syncthreads()
            ahead = 0
            for other in tile:
                if other > mine:
                    ahead += 1
            if t < players:
                out[row, t] = ahead + 1
            """,
        ),
        Wrong("    cuda.syncthreads()\n", "", "race"),
        Wrong("tile[k] >", "scores[row, k] >", "global reads by the busiest thread: 14"),
        Wrong("    cuda.syncthreads()\n    if t < players:\n", "        cuda.syncthreads()\n", "barrier"),
    ],
    "p2-windows": [
        Right(
            GAP,
            """
            for cell in range(t, min(20, x.size - (i - t)), 16):
                tile[cell] = x[i - t + cell]
            cuda.syncthreads()
            if i + 4 < x.size:
                out[i] = tile[t] + tile[t + 1] + tile[t + 2] + tile[t + 3] + tile[t + 4]
            """,
        ),
        Right(
            "if t < 4 and i + 16 < x.size:\n        tile[t + 16] = x[i + 16]",
            "if t >= 12 and i + 4 < x.size:\n        tile[t + 4] = x[i + 4]",
        ),
        Wrong("if i < x.size", "if i < out.size", "uninitialised"),
        Wrong(" and i + 16 < x.size", "", "out of range"),
        Wrong("tile[t + k]", "x[i + k]", "global reads"),
    ],
    "p2-peaks": [
        Right(
            GAP,
            """
            best = x[min(i, x.size - 1)]
            for distance in (1, 2, 4, 8):
                best = max(best, cuda.shfl_xor_sync(0xFFFF, best, distance))
            if t == 15:
                out[cuda.blockIdx.x] = best
            """,
        ),
        Right(("(8, 4, 2, 1)", "t < half"), ("(1, 2, 4, 8)", "t % (2 * half) == 0")),
        Wrong("-math.inf", "0", "Wrong values"),
        Wrong(
            ("for half in (8, 4, 2, 1):\n        cuda.syncthreads()", "t < half"),
            ("cuda.syncthreads()\n    for half in range(1, 16):", "t == 0"),
            "shared reads by the busiest thread",
        ),
        Wrong(
            "cuda.syncthreads()\n        if t < half:",
            "if t < 2 * half:\n            cuda.syncthreads()\n        if t < half:",
            "barrier",
        ),
        Wrong(
            GAP,
            """
            if t == 0:
                out[cuda.blockIdx.x] = -math.inf
            cuda.syncthreads()
            if i < x.size:
                cuda.atomic.max(out, cuda.blockIdx.x, x[i])
            """,
            "global atomics",
        ),
        Wrong(
            "tile[t] = max(tile[t], tile[t + half])",
            "cuda.atomic.max(tile, t, tile[t + half])",
            "shared atomics",
        ),
        Wrong("x[i] if i < x.size else -math.inf", "max(x[i - t], x[min(i, x.size - 1)])", "global reads"),
    ],
    "p2-balances": [
        Right(
            GAP,
            """
            mine, reach = tile[t], 1
            while reach < 16:
                cuda.syncthreads()
                if t >= reach:
                    mine += tile[t - reach]
                cuda.syncthreads()
                tile[t], reach = mine, 2 * reach
            """,
        ),
        Wrong("        cuda.syncthreads()\n        tile[t] +=", "        tile[t] +=", "race"),
        Wrong("t >= reach", "t > reach", "Wrong values"),
        Wrong(
            GAP,
            """
            for k in range(1, 16):
                cuda.syncthreads()
                if t == k:
                    tile[t] += tile[t - 1]
            """,
            "barriers: 15",
        ),
        Wrong(
            GAP,
            """
            cuda.syncthreads()
            for k in range(1, 16 * (t == 0)):
                tile[k] += tile[k - 1]
            cuda.syncthreads()
            """,
            "shared reads",
        ),
    ],
    "p2-census": [
        Right(
            GAP,
            """
            mine = labels[i] if i < labels.size else -1
            for label in range(4):
                votes = cuda.syncthreads_count(int(mine == label))
                if t == label:
                    cuda.atomic.add(counts, label, votes)
            """,
        ),
        Wrong("    if t < 4:\n        ours[t] = 0\n", "", "uninitialised"),
        Wrong("cuda.atomic.add(counts, t, ours[t])", "counts[t] += ours[t]", "race"),
        Wrong("add(ours, labels", "add(counts, labels", "global atomics"),
        Wrong("if i < labels.size:", "if i < labels.size and labels[i] >= 0:", "global reads"),
    ],
    "p2-matmul": [
        Right(
            GAP,
            """
            cuda.syncthreads()
            if k_a < inner:
                left[y, x] = a[min(r, rows - 1), k_a]
            if k_b < inner:
                right[x, y] = b[k_b, min(c, columns - 1)]
            cuda.syncthreads()
            for k in range(min(4, inner - start)):
                total = cuda.fma(left[y, k], right[x, k], total)
            """,
        ),
        Wrong("cuda.syncthreads()  #", "#", "race"),
        Wrong("k_a < inner", "k_a < inner and c < columns", "Wrong values"),
        Wrong(
            GAP,
            """
            for k in range(start, min(start + 4, inner)):
                total += a[r, k] * b[k, c] if r < rows and c < columns else 0
            """,
            "global reads",
        ),
    ],
    "p2-close-up": [
        Right(
            GAP,
            """
            votes = cuda.ballot_sync(0xFFFFFFFF, value > 0) & 0xFFFFFFFF
            if value <= 0:
                return
            out[row, cuda.popc(votes) - cuda.popc(votes >> lane)] = value
            """,
        ),
        Wrong("(1 << lane) - 1", "(2 << lane) - 1", "out of range"),
        Wrong("& ((1 << lane) - 1)", "", "race"),
        Wrong(
            ("    votes = cuda.ballot_sync(0xFFFFFFFF, value > 0)\n", "votes &"),
            ("", "cuda.ballot_sync(0xFFFFFFFF, True) &"),
            "ballot_sync",
        ),
        Wrong(
            GAP,
            """
            place = 0
            for k in range(min(lane, x.shape[1])):
                place += x[row, k] > 0
            if value > 0:
                out[row, place] = value
            """,
            "global reads",
        ),
        Wrong(
            GAP,
            """
            kept, place = cuda.shared.array(32, np.int32), 0
            kept[lane] = value > 0
            cuda.syncthreads()
            for k in range(lane):
                place += kept[k]
            if value > 0:
                out[row, place] = value
            """,
            "over budget",
        ),
    ],
}
