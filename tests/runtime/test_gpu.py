import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from labkit import launch, ops
from labkit.inspecting import compiler_available
from tests.ops.cases import CASES, assert_all_close, gradients
from tests.runtime.test_launch import block_sums, double


@pytest.mark.slow
def test_the_launch_path_against_a_driver_that_runs_nothing(tmp_path):
    """No evidence of results or speed: see stub_driver/conftest.py."""
    c_compiler, folder = shutil.which("cc"), Path(__file__).with_name("stub_driver")
    if sys.platform != "linux" or torch.version.cuda or not c_compiler or not compiler_available():
        pytest.skip("needs Linux, a C compiler, NVIDIA's compiler and a CPU build of torch")
    library = tmp_path / "libcuda.so.1"
    subprocess.run([c_compiler, "-shared", "-fPIC", "-o", library, folder / "driver.c"], check=True)
    environment = os.environ | {
        "LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', tmp_path)}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        folder / "launches.py",
        folder / "kernels.py",
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_forward_and_backward_on_a_side_stream(case):
    args, busy = case.inputs("cuda"), torch.randn(4096, 4096, device="cuda")
    gradients(case.op, args)  # Compiled first, or the stream would drain meanwhile.
    late = [torch.zeros_like(args[0]), *args[1:]]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            busy @ busy
        late[0].copy_(args[0])  # A kernel on any other stream would read the zeros.
        actual = gradients(case.op, late)
    torch.cuda.synchronize()
    assert_all_close(actual, gradients(case.expected, args))


@pytest.mark.gpu
def test_a_second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    args = CASES[0].inputs("cuda:1")
    assert_all_close(gradients(ops.encode, args), gradients(CASES[0].expected, args))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_shared_memory_and_float16():
    x, out = torch.randn(64, device="cuda"), torch.empty(8, device="cuda")
    launch(block_sums, 8, 8, x, out)
    torch.testing.assert_close(out, x.view(8, 8).sum(1))
    launch(double, 1, 64, x.half(), halves := torch.empty_like(x).half())
    assert torch.equal(halves, 2 * x.half())
