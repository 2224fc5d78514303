from labkit.lessons.task import Right, Wrong

ANSWERS = {
    "p2-rotate": [
        Wrong("    cuda.syncthreads()\n", "", "race"),
        Wrong("t + shift", "t - shift", "Wrong values"),
    ],
    "p2-places": [
        Wrong("    cuda.syncthreads()\n", "", "race"),
        Wrong("tile[k] >", "scores[row, k] >", "global reads by the busiest thread: 14"),
    ],
    "p2-windows": [
        Right(
            "if t < 4 and i + 16 < x.size:\n        tile[t + 16] = x[i + 16]",
            "if t >= 12 and i + 4 < x.size:\n        tile[t + 4] = x[i + 4]",
        ),
        Wrong("if i < x.size", "if i < out.size", "uninitialised"),
        Wrong(" and i + 16 < x.size", "", "out of range"),
    ],
    "p2-peaks": [
        Right(("(8, 4, 2, 1)", "t < half"), ("(1, 2, 4, 8)", "t % (2 * half) == 0")),
        Wrong("-math.inf", "0", "Wrong values"),
        Wrong(
            ("for half in (8, 4, 2, 1):\n        cuda.syncthreads()", "t < half"),
            ("cuda.syncthreads()\n    for half in range(1, 16):", "t == 0"),
            "shared reads by the busiest thread",
        ),
    ],
    "p2-balances": [
        Wrong("        cuda.syncthreads()\n        tile[t] +=", "        tile[t] +=", "race"),
        Wrong("t >= reach", "t > reach", "Wrong values"),
    ],
    "p2-census": [
        Wrong("    if t < 4:\n        ours[t] = 0\n", "", "uninitialised"),
        Wrong("cuda.atomic.add(counts, t, ours[t])", "counts[t] += ours[t]", "race"),
        Wrong("add(ours, labels", "add(counts, labels", "global atomics"),
    ],
    "p2-matmul": [
        Wrong("cuda.syncthreads()  #", "#", "race"),
        Wrong("k_a < inner", "k_a < inner and c < columns", "Wrong values"),
    ],
    "p2-close-up": [
        Wrong("(1 << lane) - 1", "(2 << lane) - 1", "Wrong values"),
        Wrong("& ((1 << lane) - 1)", "", "race"),
    ],
}
