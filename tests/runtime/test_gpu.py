from unittest import mock

import pytest
import torch

from labkit import launch, ops
from labkit.runtime import gpu
from tests.ops.cases import CASES, assert_all_close, gradients
from tests.runtime.test_launch import block_sums, double


def test_the_launch_uses_the_tensors_device_and_its_current_stream():
    """With stand-ins for the driver: this checks the order of calls, not that a GPU accepts them."""
    calls, device = mock.MagicMock(), torch.device("cuda", 1)
    calls.torch.current_stream.return_value.cuda_stream = 1234
    calls.kernel.py_func.__name__ = "kernel"
    with mock.patch.object(gpu, "cuda", calls.numba), mock.patch.object(torch, "cuda", calls.torch):
        gpu.launch_on_gpu(calls.kernel, (2, 1, 1), (8, 1, 1), [torch.ones(1, requires_grad=True), 3], device)
    gpu._numba_stream.cache_clear()
    calls.numba.gpus.__getitem__.assert_called_once_with(1)
    calls.torch.current_stream.assert_called_once_with(device)
    calls.numba.external_stream.assert_called_once_with(1234)
    calls.kernel.__getitem__.assert_called_once_with(((2, 1, 1), (8, 1, 1), calls.numba.external_stream()))
    assert not calls.numba.as_cuda_array.call_args.args[0].requires_grad
    names = [name for name, _, _ in calls.mock_calls]
    entered, left = (names.index(f"numba.gpus.__getitem__().__{step}__") for step in ("enter", "exit"))
    assert entered < names.index("numba.as_cuda_array") < names.index("kernel.__getitem__()") < left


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
