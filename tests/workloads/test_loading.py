import gzip
import io
import pickle
import unicodedata
from fractions import Fraction

import numpy as np
import pytest
import torch
from numpy.lib import format as npy
from scipy.ndimage import map_coordinates

from labkit.workloads import loading
from labkit.workloads.loading import load_volume

VOXELS = np.random.default_rng(0).permutation(60).reshape(3, 4, 5)


def written(write, *args, **options):
    file = io.BytesIO()
    write(file, *args, **options)
    return file.getvalue()


def saved(array):
    return written(np.save, array)


def header(shape):
    return written(npy.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": shape})


def with_voxel(value):
    array = VOXELS.astype(float, order="F")
    array[1, 2, 3] = value
    return array


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_PIECE_VOXELS", 7)

    def load(content):
        (tmp_path / "scan.npy").write_bytes(content)
        return load_volume(tmp_path / "scan.npy")

    return load


@pytest.mark.parametrize("memory_order", "CF")
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("code", "?bBhHiIqQefdg")
def test_every_real_dtype_and_layout(load, code, byte_order, memory_order):
    array = VOXELS % 2 if code == "?" else VOXELS - 20 if code.islower() else VOXELS + 20
    volume = load(saved(array.astype(np.dtype(code).newbyteorder(byte_order), order=memory_order)))
    assert volume.values.dtype == torch.float32
    assert (volume.low, volume.high) == (array.min(), array.max())
    np.testing.assert_allclose(volume.values, (array - array.min()) / np.ptp(array), rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        np.array([-128, 0, 127], np.int8),
        np.array([-(2**63), 0, 2**63 - 1], np.int64),
        np.array([2**64 - 5, 2**64 - 4, 2**64 - 1], np.uint64),
        np.array([1e9, 1e9 + 1e-3, 1e9 + 4e-3]),
        np.array([0, 5e-324, 2e-323]),
        *(np.finfo(kind).max * np.array([-1, 0.5, 1], kind) for kind in (np.half, np.double, np.longdouble)),
    ],
    ids=str,
)
def test_extreme_ranges_neither_overflow_nor_collapse(load, values):
    low, middle, high = (Fraction(*value.as_integer_ratio()) for value in values.tolist())
    got = load(saved(values.reshape(1, 1, 3))).values.flatten().tolist()
    assert got == pytest.approx([0, float((middle - low) / (high - low)), 1], rel=1e-6)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_format_version(load, version):
    volume = load(written(npy.write_array, VOXELS, version=version))
    assert repr(volume) == "3 x 4 x 5 voxels, from 0 to 59"


@pytest.mark.parametrize("memory_order", "CF")
def test_points_are_interpolated_with_x_along_the_last_axis(load, memory_order):
    points = np.random.default_rng(1).uniform(-1, 1, (6, 7, 3))
    indices = (points[..., ::-1] + 1) / 2 * (np.array(VOXELS.shape) - 1)
    expected = map_coordinates(VOXELS / 59, np.moveaxis(indices, -1, 0), order=1)
    volume = load(saved(VOXELS.copy(order=memory_order)))
    np.testing.assert_allclose(volume(torch.from_numpy(points)), expected, atol=1e-6)


UNUSABLE = {
    "2-D": (saved(VOXELS[0]), r"must be 3-D, but has shape \(4, 5\)"),
    "0-D": (saved(3.0), "must be 3-D"),
    "channels": (saved(np.stack([VOXELS, VOXELS])), "one channel"),
    "spare axis": (saved(VOXELS[None]), "squeeze"),
    "complex": (saved(VOXELS * 1j), "complex"),
    "objects": (saved(VOXELS.astype(object)), "pickled Python objects"),
    "dict": (saved({"volume": VOXELS}), "pickled Python objects"),
    "structured": (saved(np.zeros((2, 2, 2), [("density", "f4")])), "structured"),
    "strings": (saved(VOXELS.astype(str)), "not real numbers"),
    "durations": (saved(VOXELS.astype("m8[s]")), "not real numbers"),
    "pickle": (pickle.dumps(VOXELS), "a pickle"),
    "npz": (written(np.savez, VOXELS), r"\.npz"),
    "gzip": (gzip.compress(saved(VOXELS), mtime=0), "gzip"),
    "raw": (VOXELS.tobytes(), "no .npy header"),
    "text": (written(np.savetxt, VOXELS[0]), "is text"),
    "UTF-16": ("1,2,3".encode("utf-16"), "is text"),
    "no bytes": (b"", "is empty"),
    "no voxels": (saved(VOXELS[:0]), "is empty"),
    "two arrays": (saved(VOXELS) * 2, "several arrays"),
    "bad header": (saved(VOXELS).replace(b"}", b" ", 1), "damaged"),
    "NaN": (saved(with_voxel(np.nan)), r"nan at \[1, 2, 3\]"),
    "inf": (saved(with_voxel(-np.inf)), r"-inf at \[1, 2, 3\]"),
    "constant": (saved(np.full((2, 2, 2), 7)), "every voxel is 7"),
    # These two files hold no data, so the size is judged from the header alone.
    "over the limit": (header((513, 512, 512)), "over the limit of 134,217,728"),
    "at the limit": (header((512, 512, 512)), "truncated"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_an_unusable_file_is_named_with_its_cause(load, case):
    content, cause = UNUSABLE[case]
    with pytest.raises(ValueError, match=rf"^scan\.npy .*{cause}"):
        load(content)


def test_a_file_cut_anywhere_is_called_truncated(load):
    content = saved(VOXELS.astype(np.uint8))
    for length in range(1, len(content)):
        with pytest.raises(ValueError, match="truncated"):
            load(content[:length])


def test_a_volume_too_big_for_the_free_memory_is_refused(load, monkeypatch):
    monkeypatch.setattr(loading, "available_memory", lambda: 400)
    with pytest.raises(ValueError, match="needs 240 B, over half of the free memory"):
        load(saved(VOXELS))


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    np.save(tmp_path / "my crâne (1).npy", VOXELS)
    return tmp_path


@pytest.mark.parametrize(
    "typed",
    [
        "my crâne (1).npy",
        "my crâne (1)",
        "~/my crâne (1).npy",
        "$HOME/my crâne (1).npy",
        ' "~/my crâne (1).npy"\n',
        "'my crâne (1).npy'",
        "\u201cmy crâne (1).npy\u201d",
        r"my\ crâne\ \(1\).npy",
        unicodedata.normalize("NFD", "my crâne (1).npy"),
        "{uri}",
    ],
)
def test_paths_as_people_type_them(home, typed):
    assert load_volume(typed.format(uri=(home / "my crâne (1).npy").as_uri())).values.shape == (3, 4, 5)


def test_a_name_that_exists_as_typed_wins(home):
    np.save(home / "'my crâne (1).npy'.npy", VOXELS.T)
    (home / "'my crâne (1).npy'.npy").rename(home / "'my crâne (1).npy'")
    assert load_volume("'my crâne (1).npy'").values.shape == (5, 4, 3)


@pytest.mark.parametrize(
    ("path", "error", "cause"),
    [
        ("absent.npy", FileNotFoundError, "no file at 'absent.npy'"),
        ("", FileNotFoundError, "no file at ''"),
        ("C:\temp\001.npy", FileNotFoundError, "raw string"),
        ("data\0.npy", FileNotFoundError, "raw string"),
        ("~", IsADirectoryError, "is a folder"),
        (VOXELS, TypeError, "got ndarray"),
    ],
)
def test_a_bad_path_is_explained(home, path, error, cause):
    with pytest.raises(error, match=cause):
        load_volume(path)
