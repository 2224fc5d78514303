"""What one launch hands to the driver. CPU tensors stand in for CUDA ones, since nothing reads them."""

import threading
from types import SimpleNamespace

import pytest
import torch
from numba import cuda

from labkit import emulate_gpu
from labkit.runtime.gpu import launch_on_gpu

GPU = torch.device("cuda", 0)
ONE = (1, 1, 1)
TABLE = torch.zeros(6, 8)


def as_numba_sees(tensor):
    interface = tensor.numpy().__array_interface__ | {"version": 2, "data": (tensor.data_ptr(), False)}
    return cuda.as_cuda_array(SimpleNamespace(__cuda_array_interface__=interface))


@cuda.jit
def touch(x):
    pass


@pytest.mark.parametrize(
    "tensor",
    [TABLE, TABLE.T, TABLE[1:, ::3], TABLE[0].expand(2, 8), TABLE[0, 0], TABLE[0] > 0, TABLE[0].half()],
    ids=["plain", "transposed", "strided", "broadcast", "0-d", "bool", "float16"],
)
def test_a_tensor_gives_the_type_and_parameters_that_as_cuda_array_would(tensor, seen):
    seen.words_wanted = 5 + 2 * tensor.ndim
    touch[1, 1](as_numba_sees(tensor))
    expected, compiled = seen.words[: seen.words_wanted], len(touch.signatures)
    seen.words[4] = 0
    launch_on_gpu(touch, ONE, ONE, [tensor], GPU)
    assert seen.words[: seen.words_wanted] == expected and tensor.data_ptr() in expected
    assert (seen.launches, len(touch.signatures)) == (2, compiled)


def test_an_empty_tensor(seen):
    seen.words_wanted = 9
    launch_on_gpu(touch, ONE, ONE, [torch.empty(0, 3)], GPU)
    assert seen.words[2:7] == [0, 4, 0, 0, 3]  # Size, item size, pointer and shape.


@pytest.mark.parametrize("index", [1, 0])
def test_a_fresh_thread_uses_the_tensors_device_and_its_current_stream(index, seen):
    """Backward runs on such a thread."""
    arguments = (
        touch,
        (2, 3, 1),
        (8, 4, 2),
        [TABLE.clone().requires_grad_()],
        torch.device("cuda", index),
        512,
    )
    thread = threading.Thread(target=launch_on_gpu, args=arguments)
    thread.start()
    thread.join()
    assert (seen.launches, seen.device, seen.stream) == (1, index, 7000 + index)
    assert (seen.grid[:], seen.block[:], seen.shared_bytes) == ([2, 3, 1], [8, 4, 2], 512)


def test_a_lazily_conjugated_tensor_is_refused(seen):
    with pytest.raises(RuntimeError, match="resolve_conj"):
        launch_on_gpu(touch, ONE, ONE, [torch.ones(2, dtype=torch.complex64).conj()], GPU)
    assert seen.launches == 0


def test_emulate_gpu_changes_nothing(seen):
    with emulate_gpu():
        touch[1, 1](as_numba_sees(TABLE))
    assert seen.launches == 1
