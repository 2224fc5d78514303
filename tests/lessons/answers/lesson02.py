from labkit.lessons.task import GAP, Right, Wrong

ANSWERS = {
    "02-two-axes": [
        Right(
            GAP,
            """
            i, b = cuda.grid(2)
            if b >= len(x) or i >= len(x[b]):
                return
            left, weight = locate(x[b][i], len(tables[b]))
            out[b][i] = tables[b, left] + weight * (tables[b, left + 1] - tables[b, left])
            """,
        ),
        Wrong("b < x.shape[0] and i < x.shape[1]", "True", "out of range"),
        Wrong("b < x.shape[0] and ", "", "out of range"),
        Wrong(" and i < x.shape[1]", "", "out of range"),
        Wrong("i, b = ", "b, i = ", "never written"),
        Wrong(
            "if b < x.shape[0] and i < x.shape[1]:",
            "for i in range(x.shape[1] * (i == 0 and b < len(x))):",
            "elements written",
        ),
    ],
    "02-shared-table": [
        Right(
            ("x.flatten()", "x.shape), in_dims[1]"),
            ("(x := x.movedim(in_dims[1], 0)).flatten()", "x.shape), 0"),
        ),
        Wrong("x.flatten()", "xx.flatten()", "name 'xx' is not defined"),
        Wrong("x.flatten()", "x.view(-1)", "view size is not compatible"),
        Wrong("SharedTableLookup.apply(", "lookup_reference(", "the kernel never ran"),
        Wrong("flat.view(x.shape), in_dims[1]", "flat.view(x.shape), 0", "Wrong values"),
        Wrong("SharedTableLookup.apply(", "SharedTableLookup.forward(", "No gradient"),
        Wrong(
            "SharedTableLookup.apply(table, x.flatten())",
            "torch.stack([SharedTableLookup.apply(table, row) for row in x])",
            "launches",
        ),
        Wrong(
            "flat = SharedTableLookup.apply(", "flat = UnbatchedLookup.apply(", "does not have vmap support"
        ),
    ],
}
