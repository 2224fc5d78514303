"""What one launch hands to the driver. CPU tensors stand in for CUDA ones, since nothing reads them."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numba import cuda

from labkit import emulate_gpu, launch, measure, sweep
from labkit.measuring import peak_bytes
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


@cuda.jit
def optional(weight, parts, last):
    if weight is not None:
        parts[0][0] = weight[0]


@pytest.mark.parametrize("weight", [TABLE[1], None], ids=["a weight", "None"])
def test_none_and_tuples_keep_the_other_arguments_in_their_places(weight, seen):
    def words(value):
        if isinstance(value, tuple):
            return [word for part in value for word in words(part)]
        if isinstance(value, torch.Tensor):
            return [0, 0, value.numel(), 4, value.data_ptr(), len(value), 4 * value.stride(0)]
        return [value or 0]

    args = weight, (TABLE[0], 5, (TABLE[:, 0], None), (TABLE[2], TABLE[3])), 77
    seen.words_wanted = len(words(args))
    launch_on_gpu(optional, ONE, ONE, args, GPU)
    assert seen.words[: seen.words_wanted] == words(args)
    ptx = optional.inspect_asm(optional.signatures[-1])
    assert ptx[ptx.index(".entry") :].partition(")")[0].count(".param") == seen.words_wanted


def test_measure_waits_for_gpu_work_that_no_argument_or_result_shows(seen):
    array = cuda.device_array(8, np.float32)
    for fn, *args in [
        [lambda: launch(touch, 1, 1, array)],
        [lambda: touch[1, 1](array)],
        [lambda: launch_on_gpu(touch, ONE, ONE, [TABLE], GPU)],
        [lambda array: None, array],
    ]:
        seen.waited_at = before = seen.launches
        cost = measure(fn, *args, min_seconds=0)
        assert cost.device == GPU and cost.host_seconds is not None
        assert args or seen.waited_at > before + len(cost.samples)
    assert measure(TABLE.sin, min_seconds=0).device.type == "cpu"


def test_device_arrays_count_as_memory(seen):
    def allocate():
        cuda.device_array(3000, np.uint8)
        return cuda.device_array(1000, np.uint8)[:5], cuda.device_array(2500, np.uint8)

    assert peak_bytes(allocate) == 3500


def test_a_sweep_times_each_variant_on_its_own_device(seen):
    array = cuda.device_array(8, np.float32)
    variants = {"gpu": lambda x: touch[1, 1](array) or x, "cpu": lambda x: x}
    rows = sweep(variants, lambda: TABLE, min_seconds=0).results
    assert rows[0]["device"].startswith("GPU: Stub") and rows[1]["device"].startswith("CPU")
