"""What a launch on the CPU raises and warns of."""


class CompileError(TypeError):
    """A kernel does not compile. The message gives the reason, then the line."""


class DeadlockError(RuntimeError):
    """Threads wait for each other in a way that can never end."""


class InvalidKernelWarning(RuntimeWarning):
    """A kernel runs on the CPU, but a GPU's compiler rejects it."""
