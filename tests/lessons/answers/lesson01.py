from labkit.lessons.task import Right, Wrong

ANSWERS = {
    "01-nearest": [
        Right("table[left] if weight < 0.5 else table[left + 1]", "table[left + round(weight)]"),
        Wrong("i < x.size", "True", "out of range"),
        Wrong("i < x.size", "i <= x.size", "out of range"),
        Wrong("cuda.grid(1)", "cuda.threadIdx.x", "race"),
        Wrong(" if weight < 0.5 else table[left + 1]", "", "Wrong values"),
    ],
    "01-nearest-backward": [
        Wrong("cuda.atomic.add(grad_table, entry, grad[i])", "grad_table[entry] += grad[i]", "race"),
        Wrong("grad_table, entry, ", "grad_table[entry], ", "the array and the index"),
        Wrong("entry, grad[i])", "entry, 1.0)", "Wrong values"),
    ],
    "01-splat": [
        Right("blocks_for(len(x)), THREADS", "len(x) // 32 + 1, 32"),
        Wrong("new_zeros", "new_empty", "whatever was in memory"),
        Right(", grid=grid", ""),
        Wrong("x.new_zeros(size)", "torch.zeros_like(x)", "out of range"),
    ],
}
