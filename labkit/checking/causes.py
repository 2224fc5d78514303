"""What can be wrong: each cause's code, the lesson that explains it and the usual fix."""

LESSONS = {
    "01": "kernels and autograd.Function",
    "02": "vmap rules",
    "03": "data-dependent dispatch",
    "04": "ragged batches",
    "06": "mixed precision",
    "08": "threads that cooperate",
    "09": "your own kernel, with labkit.op",
}

_FIXES = {
    "01": {
        "raises": "Nothing else can be checked until this call runs.",
        "no-output": "Return a tensor, or a tuple, list or dict that holds some.",
        "out-of-bounds": "A thread indexes outside an array. The last block has spare threads, so guard "
        "with `if i < n`.",
        "data-race": "The values may be right here by luck, and wrong at random on a GPU.",
        "not-repeatable": "Look for state kept between calls, a private random generator, or threads that "
        "write one element without an atomic.",
        "uninitialised": "Memory from torch.empty reaches the result. Launch enough blocks (round up), "
        "write on every branch, and start sums from torch.zeros.",
        "reused-buffer": "Calls share one output buffer. Allocate a new one in each call.",
        "mutates-input": "Write to a new tensor: the caller and autograd still need the old values.",
        "wrong-values": "The forward computation differs from the reference.",
        "input-strides": "The code assumes contiguous memory. Index through the strides, or call "
        ".contiguous() first. Note that empty_like copies its argument's strides.",
        "not-differentiable": "If it should have gradients, wrap the kernel in an autograd.Function, or use "
        "labkit.op.",
        "backward-raises": "Write a backward that returns one gradient, or None, for each input.",
        "backward-mutates": "Other nodes share the incoming gradient and the saved tensors. Write to a new "
        "tensor.",
        "shared-state": "Backward reads something that a later call replaces. Keep it on ctx, or use "
        "save_for_backward: not a global, an attribute of the class or a shared buffer.",
        "spoils-saved-state": "Backward changes or deletes what forward saved, but it may run again, as for "
        "a Jacobian. Write to a new tensor.",
        "missing-gradient": "Backward returns None or zeros for it, or it is detached. If that is intended, "
        "name it in fixed=.",
        "wrong-gradient": "Check the formula, the product with the incoming gradient, the order of the "
        "returned gradients, and that contributions to one element are added (atomically), not assigned.",
        "needs-input-grad": "Backward reads the wrong entry of ctx.needs_input_grad, or saves too little.",
        "gradient-strides": "Backward assumes a contiguous gradient, but .sum() sends stride 0, and "
        "transposes and cat send other strides. Index through the strides, or call grad.contiguous().",
        "saved-strides": "Backward assumes that a saved input is contiguous. Save the contiguous copy that "
        "forward used.",
    },
    "02": {
        "random": "The function draws random numbers, so no two calls can be compared. Pass the noise in as "
        "an argument, or put the module in eval mode.",
        "no-vmap-rule": "vmap cannot see inside a kernel. Give the Function a `vmap` staticmethod, give the "
        "custom op a rule with register_vmap, or let labkit.op write the rule.",
        "no-setup-context": "vmap and torch.func need a Function whose forward takes no ctx, with a "
        "separate setup_context.",
        "in-place-under-vmap": "A batched value is written into an unbatched tensor. Use the out-of-place "
        "op, or x.new_zeros.",
        "not-batchable": "The function uses something that vmap cannot batch, such as out=, .data or raw "
        "strides.",
        "wrong-vmap-rule": "The rule must equal a loop over samples. Check how it folds and unfolds the "
        "batch, and the out_dims it returns.",
        "rule-dtype": "The rule must return the dtype of a plain call. Look for a cast, or a tensor made "
        "with no dtype=.",
        "shared-argument": "The rule mishandles in_dims=None. Such an argument has no batch axis: expand it "
        "or share it.",
        "batched-argument": "The rule treats an argument as shared even when it is batched. Give each "
        "sample its own, or name the argument in fixed= if it is never batched.",
        "ignores-in-dims": "The rule assumes that the batch is axis 0. Move it there with x.movedim(in_dim, "
        "0).",
        "rule-strides": "The rule moves the batch axis, then treats the result as contiguous. Use .reshape "
        "or .contiguous().",
        "nested-vmap": "Under two vmaps the rule's tensors are still batched, or have one more axis. Fold "
        "the batch away and call .apply again, not the kernel.",
        "batch-of-one": "A squeeze() or a test on a size probably removes the batch axis.",
        "empty-batch": "Skip the launch when there are no elements, and give reshape explicit sizes in "
        "place of -1.",
        "launch-loop": "The rule launches once for each sample. Fold the batch into the grid, as labkit.op "
        "does.",
        "python-loop": "The rule loops over samples in Python. Fold the batch into one call.",
        "vmap-fallback": "With no batching rule, torch calls the op once for each sample. Register a rule, "
        "or use another op.",
        "rule-drops-gradient": "The rule calls the kernel directly or detaches, so autograd records "
        "nothing. Call .apply there.",
        "vmap-gradient": "Backward is wrong for the batched call that the rule makes. A shared argument's "
        "gradient is the sum over samples.",
        "kernel-in-backward": "Under torch.func, backward gets wrapped tensors that have no memory. Give "
        "the backward kernel its own Function, with its own vmap rule, or decorate it with labkit.op.",
        "custom-op-autograd": "torch.func cannot use register_autograd. Call the custom op from an "
        "autograd.Function, or use labkit.op.",
        "func-gradient": "torch.func and .backward() disagree. Save tensors with save_for_backward in "
        "setup_context.",
        "backward-rule": "The backward Function needs a vmap rule that keeps each sample's gradient apart, "
        "whichever of the incoming gradient and the saved tensors are batched.",
        "torch-fault": "No custom rule is involved, so this comes from torch itself.",
    },
    "03": {
        "nan-gradient": "torch.where differentiates the branch not taken too, and 0 * NaN is NaN. Make that "
        "branch's input safe first, or run each branch on its own samples only.",
        "data-dependent": "Python cannot branch or index on a batched value. Use a gather, torch.where or "
        "labkit.switch, or name the argument in fixed= if it is never batched.",
    },
    "04": {
        "data-dependent-size": "vmap needs one output shape for all samples. Use a mask, or flat values "
        "with offsets.",
    },
    "06": {
        "low-precision": "Accumulate in float32 or wider, and check any kernel that only this type uses.",
        "autocast-rounds-inputs": "Rounding the inputs to 16 bits explains it. Keep coordinates in float32; "
        "cast only the data.",
        "autocast-values": "Check that 16-bit storage is read as the right type, and that sums stay in "
        "float32.",
    },
    "08": {
        "unset-read": "Set each element first, with cuda.syncthreads() before other threads read it.",
        "bad-barrier": "All threads must reach one barrier: keep it out of branches that only some take.",
    },
    "09": {
        "tuned-kernel": "The function given to register_cpu must compute what the kernel does. A GPU runs "
        "the kernel, and derivatives are generated from it.",
        "jvp-zeros": "A custom op drops tangents silently. Call it from an autograd.Function, or use "
        "labkit.op.",
        "wrong-jvp": "The jvp must apply the same Jacobian as backward.",
        "nested-jvp": "torch does not differentiate a Function's jvp in forward mode. Use jacfwd(jacrev(f)) "
        "for a Hessian, or labkit.op, which generates every order.",
        "second-order": "Part of backward is hidden from autograd, by @once_differentiable, a detach or a "
        "saved intermediate. Make it a Function whose own backward is right or raises, or use labkit.op.",
        "compile-values": "Check the op's fake implementation, and that it declares what it mutates.",
        "compile-gradient": "The compiler traced through the Function and lost its backward. Call it from a "
        "function marked torch.compiler.allow_in_graph, or use labkit.op.",
    },
}
CAUSES = {cause: (lesson, fix) for lesson, fixes in _FIXES.items() for cause, fix in fixes.items()}
