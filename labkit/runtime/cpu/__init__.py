"""The CPU engine: an unchanged CUDA kernel, compiled to machine code.

`inference` gives a kernel the types that CUDA's compiler would, and `lowering` turns it into LLVM code for
one thread. `builtins`, `accesses`, `loops` and a recording's `hooks` add to that through the `emitter`.
`driver` adds the loops over threads, or the `scheduler` if they wait for each other. `building` makes machine
code of it all, and `running` or `recording` runs that.
"""
