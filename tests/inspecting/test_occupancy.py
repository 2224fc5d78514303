import importlib.metadata
import itertools
import shutil
import subprocess

import pytest

from labkit.inspecting.occupancy import MULTIPROCESSORS, occupancy

CALCULATOR = """
#include <cstdio>
#include "cuda_occupancy.h"
int main() {
    cudaOccDeviceProp gpu; cudaOccFuncAttributes kernel; cudaOccDeviceState state; cudaOccResult result;
    int warps, kib, threads, shared;
    while (scanf("%d %d %d %d %d %d %d", &gpu.computeMajor, &gpu.computeMinor, &warps, &kib,
                 &threads, &kernel.numRegs, &shared) == 7) {
        gpu.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
        gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
        gpu.warpSize = 32; gpu.numSms = kernel.numBlockBarriers = 1;
        gpu.maxThreadsPerMultiprocessor = 32 * warps;
        gpu.sharedMemPerBlock = gpu.sharedMemPerBlockOptin = 48 * 1024;
        gpu.sharedMemPerMultiprocessor = 1024 * kib;
        gpu.reservedSharedMemPerBlock = gpu.computeMajor >= 8 ? 1024 : 0;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, shared))
            return 1;
        printf("%d\\n", result.activeBlocksPerMultiprocessor);
    }
}
"""


@pytest.mark.slow
def test_blocks_match_the_calculator_in_cudas_headers(tmp_path):
    runtimes = [d for d in importlib.metadata.distributions() if d.name == "nvidia-cuda-runtime"]
    headers = [file.locate() for d in runtimes for file in d.files if file.name == "cuda_occupancy.h"]
    if not headers or not shutil.which("c++"):
        pytest.skip("needs a C++ compiler and CUDA 13's headers")
    command = ["c++", "-I", headers[0].parent, "-o", tmp_path / "calculator", "-xc++", "-"]
    subprocess.run(command, input=CALCULATOR, text=True, check=True)
    threads, registers = (1, 32, 33, 96, 160, 256, 700, 1024), (8, 32, 33, 41, 64, 65, 129, 255)
    cases = list(itertools.product(MULTIPROCESSORS, threads, registers, (0, 1, 4096, 4224, 20_000, 49_152)))
    rows = [(*cc, MULTIPROCESSORS[cc].warps, MULTIPROCESSORS[cc].shared_kib, *rest) for cc, *rest in cases]
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    answers = subprocess.run(tmp_path / "calculator", input=text, text=True, check=True, capture_output=True)
    assert [occupancy(*case).blocks for case in cases] == list(map(int, answers.stdout.split()))


def test_the_limit_is_named():
    assert occupancy((8, 0), 256, 16, 0).fraction == 1
    assert occupancy((8, 0), 32, 16, 0).limited_by == ("blocks",)
    assert "50%" in repr(occupancy((9, 0), 128, 64, 0)) and "registers" in repr(occupancy((9, 0), 128, 64, 0))
    assert "refuses the launch" in repr(occupancy((8, 0), 1024, 128, 0))
