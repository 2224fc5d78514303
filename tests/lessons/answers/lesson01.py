from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "01-nearest": [
        Right(
            GAP,
            """
            i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
            if i >= len(x):
                return
            out[i] = table[int(min(max(x[i], 0), 1) * (len(table) - 1) + 0.5)]
            """,
        ),
        Right("table[left] if weight < 0.5 else table[left + 1]", "table[left + round(weight)]"),
        Wrong("i < x.size", "True", "out of range"),
        Wrong("i < x.size", "i <= x.size", "out of range"),
        Wrong("cuda.grid(1)", "cuda.threadIdx.x", "race"),
        Wrong(" if weight < 0.5 else table[left + 1]", "", "Wrong values"),
    ],
    "01-nearest-backward": [
        Right(
            GAP,
            """
            if weight >= 0.5:
                cuda.atomic.sub(grad_table, left + 1, -grad[i])
            else:
                cuda.atomic.add(grad_table[left:], 0, grad[i])
            """,
        ),
        Wrong("cuda.atomic.add(grad_table, entry, grad[i])", "grad_table[entry] += grad[i]", "race"),
        Wrong("grad_table, entry, ", "grad_table[entry], ", "the array and the index"),
        Wrong("entry, grad[i])", "entry, 1.0)", "Wrong values"),
    ],
    "01-splat": [
        Right("blocks_for(len(x)), THREADS", "len(x) // 32 + 1, 32"),
        Wrong("new_zeros", "new_empty", "uninitialised"),
        Right(", grid=grid", ""),
        Wrong("x.new_zeros(size)", "torch.zeros_like(x)", "out of range"),
        Wrong("cuda.atomic.add(out, left, 1 - weight)", "out[left] += 1 - weight", "race"),
        Wrong("if i < x.size:", "while i < x.size:", "a loop that never ends"),
        Wrong("blocks_for(len(x)), THREADS", "blocks_for(size), THREADS", "Only 256 threads ran"),
    ],
}
