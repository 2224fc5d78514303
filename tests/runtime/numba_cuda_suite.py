"""Run the tests that ship in the numba-cuda wheel, in place, under `emulate_gpu`.

They were written for a GPU, by other people, so they are an independent statement of what a GPU does.

    python -m tests.runtime.numba_cuda_suite                          # Every module in MODULES.
    python -m tests.runtime.numba_cuda_suite cudapy.test_sync -v      # Some, with each failure's message.

A failure is fine only if it matches one of REASONS. The exit status is 1 if any does not.
"""

import argparse
import contextlib
import io
import re
import sys
import unittest
import warnings
from collections import Counter

import labkit

# Those about the language of kernels and the host calls that are emulated. The wheel's other modules are
# about NVIDIA's compiler, linker, debugger and driver.
_CUDAPY = """
    array array_args array_methods atomics blackscholes boolean casting complex_kernel constmem
    cooperative_groups cuda_jit_no_types device_func forall freevar frexp_ldexp globals idiv intrinsics
    iterators lang laplace libdevice localmem mandel math matmul minmax montecarlo nondet operator powi
    py2_div_issue random record_dtype recursion reduction retrieve_autoconverted_arrays slicing sm sync
    vectorize_decor vectorize_device vectorize_scalar_arg warp_ops
"""
_EXAMPLES = "cg cpu_gpu_compat laplace matmul montecarlo random reduction sessionize ufunc vecadd"
_HOST = "cuda_array_slicing cuda_devicerecord cuda_ndarray events pinned"
MODULES = [
    f"{folder}.test_{name}"
    for folder, names in {"cudapy": _CUDAPY, "doc_examples": _EXAMPLES, "cudadrv": _HOST}.items()
    for name in names.split()
]

# Why a test may fail, and a pattern for its name followed by its traceback.
REASONS = {
    "reads what NVIDIA's compiler made": (
        r"(attribute '|has no )(inspect_\w+|regs_per_thread|_codelibrary|_type_annotation)"
        r"|\.inspect_asm\(|test_issue_4628"
    ),
    "links CUDA C++, or uses cuda.core directly": (
        r"ExternFunction|declare_device|test_kernel_with_(buffer|strided_memory_view)|cuda_core_stream"
    ),
    "expects numba's own class of error": r"TypingError not raised|test_device_func_as_kernel_disallowed",
    "uses numba's extension hooks or raw pointers": (
        r"_in_from_config|test_struct_model_type_arr|test_[cf]array"
    ),
    "allocates inside a kernel": r"test_array_copy",
    "checks that numba waits for a stream": r"Expected 'synchronize' to have been called",
}


def outcomes(name):
    """The name, outcome and traceback of each test in a module or class."""
    for test in _flatten(unittest.defaultTestLoader.loadTestsFromName(f"numba.cuda.tests.{name}")):
        result = unittest.TestResult()
        with labkit.count_launches() as launches, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with contextlib.redirect_stdout(io.StringIO()):
                unittest.TestSuite([test]).run(result)
        test_name = test.id().removeprefix("numba.cuda.tests.")
        faults = "\n".join(text for _, text in result.failures + result.errors)
        if faults:
            known = (why for why, pattern in REASONS.items() if re.search(pattern, f"{test_name}\n{faults}"))
            yield test_name, f"fail: {next(known, 'UNEXPLAINED')}", faults
        elif result.skipped or result.expectedFailures or result.unexpectedSuccesses:
            yield test_name, "skipped or expected to fail by numba-cuda itself", ""
        else:
            yield test_name, "pass, running a kernel" if launches.count else "pass, with no kernel run", ""


def _flatten(suite):
    for test in suite:
        yield from _flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES)
    parser.add_argument("-v", "--verbose", action="store_true", help="show explained failures too")
    options, counts = parser.parse_args(), Counter()
    with labkit.emulate_gpu():
        for module in options.modules:
            for name, outcome, faults in outcomes(module):
                counts[outcome] += 1
                print(f"{name}: {outcome}", flush=True)
                if outcome.endswith("UNEXPLAINED") or faults and options.verbose:
                    print(faults, flush=True)
    print(*(f"{count:5} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    return "fail: UNEXPLAINED" in counts


if __name__ == "__main__":
    sys.exit(main())
