from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "03-gather": [
        Right("tables[label[None], left[None]][0]", "tables.flatten().gather(0, label * (last + 1) + left)"),
        Wrong("tables[label[None], left[None]][0]", "tables[label, left]", ".item()"),
        Wrong("tables[label[None], left[None] + 1][0]", "tables[0, left[None] + 1][0]", "Wrong values"),
    ],
    "03-where": [
        Right("torch.where(label == 1, harmless.log(), x**2)", "harmless.log() + (1 - label) * x**2"),
        Wrong("harmless.log()", "x.log()", "the gradient of x"),
        Wrong("harmless.log()", "x.abs().log()", "the gradient of x"),
        Wrong("harmless.log()", "x.clamp(min=1e-9).log()", "Wrong values in the result"),
    ],
    "03-search": [
        Right(
            GAP,
            """
            i = cuda.grid(1)
            if i < x.size:
                row, piece, step = knots[labels[i]], 0, 1024
                while step:
                    if piece + step < row.size - 1 and row[piece + step] <= x[i]:
                        piece += step
                    step //= 2
                pieces[i] = piece
            """,
        ),
        Wrong("i < x.size", "True", "out of range"),
        Wrong("<= value", "< value", "Wrong values"),
        Wrong("knots.shape[1] - 1", "knots.shape[1]", "Wrong values"),
        Wrong("(low + high) // 2", "low + 1", "over budget"),
    ],
}
