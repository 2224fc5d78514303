from labkit.lessons.task import GAP, Right, Wrong

_POSITION = "(u + np.float32(1)) * np.float32(0.5) * np.float32(size - 1)"
_GRADIENT = "(gradient,) = torch.autograd.grad(loss_of(table) * scale, table)"

ANSWERS = {
    "06-float32": [
        Right(
            GAP,
            """
            from_the_middle = np.float32(size - 1) / np.float32(2)
            return cuda.fma(u, from_the_middle, from_the_middle)
            """,
        ),
        Right("* np.float32(0.5) * np.float32(size - 1)", "* np.float32(size - 1) / np.float32(2)"),
        Wrong("np.float32(0.5)", "0.5", "in float64"),
        Wrong("np.float32(size - 1)", "(size - 1)", "in float64"),
        Wrong("(u + np.float32(1))", "np.float32(u + 1)", "in float64"),
        Wrong(_POSITION, "np.float32((u + 1) * (size - 1) / 2)", "in float64"),
        Wrong("np.float32(size - 1)", "np.float32(size)", "Wrong values"),
        Wrong(
            ("(u + np.float32(1))", "def cell_position"),
            (
                "above(u)",
                "@cuda.jit(device=True)\ndef above(u):\n    return np.float32(u + 1)\ndef cell_position",
            ),
            "In above",
        ),
    ],
    "06-rms": [
        Right(GAP, "return (torch.dot(x.double(), x.double()) / len(x)).sqrt().to(x.dtype)"),
        Right("wide.square().mean().sqrt()", "(wide.norm() / len(x) ** 0.5)"),
        Wrong("wide.square()", "x.square().float()", "got inf and"),
        Wrong("torch.promote_types(x.dtype, torch.float32)", "torch.float32", "x=float64"),
        Wrong(".to(x.dtype)", "", "dtype float32 instead of float16"),
        Wrong(
            GAP, "return (x.float() if x.max() > 100 else x).square().mean().sqrt().to(x.dtype)", "got 0 and"
        ),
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
