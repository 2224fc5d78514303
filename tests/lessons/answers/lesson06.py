from labkit.lessons.task import Right, Wrong

_POSITION = "(u + np.float32(1)) * np.float32(0.5) * np.float32(size - 1)"
_GRADIENT = "(gradient,) = torch.autograd.grad(loss_of(table) * scale, table)"

ANSWERS = {
    "06-float32": [
        Right("* np.float32(0.5) * np.float32(size - 1)", "* np.float32(size - 1) / np.float32(2)"),
        Wrong("np.float32(0.5)", "0.5", "in float64"),
        Wrong("np.float32(size - 1)", "(size - 1)", "in float64"),
        Wrong("(u + np.float32(1))", "np.float32(u + 1)", "in float64"),
        Wrong(_POSITION, "np.float32(np.multiply(np.add(u, 1), np.divide(size - 1, 2)))", "in float64"),
        Wrong("np.float32(size - 1)", "np.float32(size)", "Wrong values"),
    ],
    "06-rms": [
        Right("wide.square().mean().sqrt()", "(wide.norm() / len(x) ** 0.5)"),
        Wrong("wide.square()", "x.square().float()", "float16 values near 30000"),
        Wrong("torch.promote_types(x.dtype, torch.float32)", "torch.float32", "float64 values"),
        Wrong(".to(x.dtype)", "", "dtype float32 instead of float16"),
    ],
    "06-scaling": [
        Right(_GRADIENT, "gradient = torch.func.grad(lambda t: loss_of(t) * scale)(table)"),
        Right(_GRADIENT, "(loss_of(table) * scale).backward(); gradient = table.grad"),
        Wrong(" / scale", "", "Wrong values"),
        Wrong((" * scale", " / scale"), ("", ""), "got 0 and"),
        Wrong(("(table) * scale", " / scale"), ("(table.double())", ""), "got 0 and"),
        Wrong((" * scale", " / scale"), (" * 2**28", " / 2**28"), "got inf and"),
    ],
}
