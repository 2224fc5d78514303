"""`python -m tests.runtime.random_kernels FIRST STOP` tries those seeds, and prints each failure, shrunk.

With NUMBA_CPU_NAME=haswell and NUMBA_CPU_FEATURES=+avx,+avx2,+f16c,+fma, it tries the code for AVX2.
"""

import sys

from tests.runtime.random_kernels.comparing import (
    NOT_WIDENED,
    block_shapes,
    disagreement,
    kernel_of,
    shrunk,
    source_of,
)
from tests.runtime.random_kernels.writing import Writer


def passes(seed):
    module = Writer(seed).module()
    kernel = kernel_of(module)
    for threads in block_shapes(seed):
        if (found := disagreement(kernel, threads, seed)) == NOT_WIDENED:
            print("(not widened)", end=" ")
        elif found:
            break
    else:
        return True

    def check(smaller):
        return disagreement(kernel_of(smaller), threads, seed)

    module = shrunk(module, lambda smaller: check(smaller).partition(":")[0] == found.partition(":")[0])
    print(f"\nSeed {seed}, threads {threads}: {check(module)}\n{source_of(module)}")
    return False


failed = []
for seed in range(*map(int, sys.argv[1:])):
    print(seed, end=" ", flush=True)  # In case the process dies.
    failed += [seed] * (not passes(seed))
sys.exit(f"\nThese seeds failed: {failed}" if failed else 0)
