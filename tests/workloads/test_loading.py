import gzip
import io
import itertools
import pickle
import unicodedata
from fractions import Fraction

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from numpy.lib import format as npy
from scipy.ndimage import map_coordinates

from labkit.workloads import loading, voxels
from labkit.workloads.loading import load_volume
from labkit.workloads.volumes import sample_scan

VOXELS = np.random.default_rng(0).permutation(60).reshape(3, 4, 5)
SHORTS = VOXELS.astype(np.int16)


def written(write, *args, **options):
    file = io.BytesIO()
    write(file, *args, **options)
    return file.getvalue()


def saved(array):
    return written(np.save, array)


def nifti(array, affine=None, kind=nibabel.Nifti1Image):
    return kind(array, np.eye(4) if affine is None else affine, dtype=array.dtype).to_bytes()


def nifti_header(shape):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_offset(352)
    return header.binaryblock + bytes(4)


def tiff(array, photometric="minisblack", **options):
    return written(tifffile.imwrite, array, photometric=photometric, **options)


def tiff_by_slices(array):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for part in array:
            writer.write(part, photometric="minisblack")
    return file.getvalue()


def with_voxel(value):
    array = VOXELS.astype(float, order="F")
    array[1, 2, 3] = value
    return array


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_PIECE_VOXELS", 7)

    def load(content, name="scan.npy", **options):
        (tmp_path / name).write_bytes(content)
        return load_volume(tmp_path / name, **options)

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


SAME_VOXELS = {
    "scan.NPY": saved(VOXELS),
    "array under another name.dat": saved(VOXELS),
    "scan.nii": nifti(SHORTS.T),
    "scan.v2.Nii.Gz": gzip.compress(nifti(SHORTS.T)),
    "second version.NII": nifti(SHORTS.T, kind=nibabel.Nifti2Image),
    "one time step.nii": nifti(SHORTS.T[..., None]),
    "padded.nii": nifti(SHORTS.T) + bytes(16),
    "scan.tif": tiff(SHORTS),
    "no metadata.TIFF": tiff(SHORTS, metadata=None, byteorder=">"),
    "deflated.tif": tiff(SHORTS, compression="zlib", bigtiff=True),
    "imagej.tif": tiff(SHORTS, imagej=True, metadata={"axes": "ZYX"}),
    "scan.ome.tif": tiff(SHORTS[None, :, None], ome=True, metadata={"axes": "TZCYX"}),
    "a slice at a time.tif": tiff_by_slices(SHORTS),
}


@pytest.mark.parametrize("name", SAME_VOXELS)
def test_every_format_gives_the_same_voxels(load, name):
    volume = load(SAME_VOXELS[name], name)
    assert repr(volume) == "3 x 4 x 5 voxels, from 0 to 59"
    np.testing.assert_allclose(volume.values, VOXELS / 59, rtol=1e-6)


@pytest.mark.parametrize(("stored", "dtype"), [("u1", "uint8"), (">i2", ">i2"), ("f4", torch.float32)])
def test_raw_voxels(load, stored, dtype):
    volume = load(VOXELS.astype(stored).tobytes(), "scan.raw", shape=[3, 4, 5], dtype=dtype)
    np.testing.assert_allclose(volume.values, VOXELS / 59, rtol=1e-6)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_nifti_scan_lies_as_its_affine_says(load, order):
    shape, millimetres = np.array([5, 9, 4]), np.array([1.5, 0.5, 3])
    indices = np.moveaxis(np.indices(shape), 0, -1)
    slopes = np.array([1, 10, 100])
    for signs in itertools.product([1, -1], repeat=3):
        axes = np.eye(3)[:, order] * signs * millimetres
        # Each voxel holds a linear function of its place in the scanner.
        places = (indices - (shape - 1) / 2) @ axes.T
        volume = load(nifti(places @ slopes, nibabel.affines.from_matvec(axes, [7, 8, 9])), "scan.nii")
        reach = places.max((0, 1, 2))
        assert volume.extent == pytest.approx(reach / reach.max())
        points = np.random.default_rng(0).uniform(-reach, reach, (20, 3))
        found = volume.low + (volume.high - volume.low) * volume(torch.from_numpy(points / reach.max()))
        np.testing.assert_allclose(found, points @ slopes, atol=1e-3)


@pytest.mark.parametrize("slope", [2.0, -0.5])
def test_a_nifti_scan_keeps_its_units(load, slope):
    image = nibabel.Nifti1Image(SHORTS.T, np.eye(4))
    image.header.set_slope_inter(slope, -1024)
    volume, units = load(image.to_bytes(), "ct.nii"), slope * VOXELS - 1024
    assert (volume.low, volume.high) == (units.min(), units.max())
    np.testing.assert_allclose(volume.values, (units - units.min()) / np.ptp(units), atol=1e-6)


def test_a_voxel_size_shapes_the_box_and_nothing_lies_beside_it(load):
    volume = load(saved(VOXELS), voxel_size=(4, 1, 1))
    assert volume.extent == (0.5, 0.375, 1)
    points = torch.tensor([[0.5, 0.375, 1], [0.6, 0.375, 1], [0.5, 0.375, 1.1]])
    assert volume(points).tolist() == pytest.approx([VOXELS[-1, -1, -1] / 59, 0, 0])


def test_axes_in_another_order(load):
    volume = load(saved(VOXELS.transpose(1, 2, 0)), axes="yxz")
    np.testing.assert_allclose(volume.values, VOXELS / 59, rtol=1e-6)


@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, 1, -1)])
def test_a_scan_from_a_tilted_gantry_keeps_its_shape(load, signs):
    shape, slopes = np.array([5, 9, 4]), np.array([1, 10, 100])
    axes = np.array([[1.5, 0, 0], [0, 0.5, 1], [0, 0, 3]]) * signs
    places = (np.moveaxis(np.indices(shape), 0, -1) - (shape - 1) / 2) @ axes.T
    volume = load(nifti(places @ slopes, nibabel.affines.from_matvec(axes)), "ct.nii")
    reach = places.max((0, 1, 2))
    assert volume.extent == pytest.approx(reach / reach.max(), rel=1e-3)
    found = volume.low + (volume.high - volume.low) * volume(torch.from_numpy(0.9 * places / reach.max()))
    np.testing.assert_allclose(found, 0.9 * places @ slopes, atol=0.05)


def test_nan_can_stand_for_a_value(load):
    volume = load(saved(with_voxel(np.nan)), nan=-1)
    assert (volume.low, volume.values[1, 2, 3]) == (-1, 0)


def with_a_flipped_checksum(content):
    packed = bytearray(gzip.compress(content))
    packed[-6] ^= 1
    return packed


UNUSABLE = {
    "2-D.npy": (saved(VOXELS[0]), r"must be 3-D, but has shape \(4, 5\)"),
    "channels.npy": (saved(np.stack([VOXELS, VOXELS])), "one channel"),
    "spare axis.npy": (saved(VOXELS[None]), "axes of size 1"),
    "complex.npy": (saved(VOXELS * 1j), "complex128 values, not real numbers"),
    "objects.npy": (saved(VOXELS.astype(object)), "Python objects"),
    "strings.npy": (saved(VOXELS.astype(str)), "not real numbers"),
    "pickle.npy": (pickle.dumps(VOXELS), "cannot be read as a NumPy array"),
    "no bytes.nii": (b"", "is empty"),
    "no voxels.npy": (saved(VOXELS[:0]), "is empty"),
    "two arrays.npy": (saved(VOXELS) * 2, "several arrays"),
    "NaN.npy": (saved(with_voxel(np.nan)), "nan=0"),
    "inf.npy": (saved(with_voxel(-np.inf)), "runs from -inf"),
    "constant.npy": (saved(np.full((2, 2, 2), 7)), "every voxel is 7"),
    "voxels.raw": (b"plain bytes", r"pass both shape=\(z, y, x\) and dtype="),
    "arrays.npz": (written(np.savez, VOXELS), r"does not end in \.npy, \.nii"),
    "series.nii": (nifti(np.stack([SHORTS, SHORTS], -1)), "one channel or time step"),
    "one slice in time.nii": (nifti(SHORTS[:, :, None]), "must be 3-D"),
    "appended.nii": (nifti(SHORTS) + SHORTS.tobytes(), "more data than"),
    "not packed.nii.gz": (nifti(SHORTS), "Not a gzipped file"),
    "changed.nii.gz": (with_a_flipped_checksum(nifti(np.tile(SHORTS, 99))), "CRC check failed"),
    "text.nii": (b"1, 2, 3\n" * 99, "cannot be read as a NIfTI scan"),
    # These two hold no voxels, so the size is judged from the header alone.
    "over the limit.nii.gz": (gzip.compress(nifti_header((513, 512, 512))), "over the limit of 134,217,728"),
    "cut short.nii": (nifti_header((3, 4, 5)), "has 352 bytes, but its voxels need 592"),
    "photo.tif": (tiff(SHORTS[..., :3].astype("u1"), "rgb"), "holds colours"),
    "planar photo.tif": (tiff(SHORTS, "rgb", planarconfig="separate", metadata=None), "holds colours"),
    "one slice.tif": (tiff(SHORTS[0]), "Stack its slices"),
    "two stacks.tif": (tiff_by_slices([SHORTS, SHORTS]), "must be 3-D"),
    "text.tif": (b"1, 2, 3\n" * 99, "not a TIFF file"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_file_is_named_with_its_cause(load, name):
    content, cause = UNUSABLE[name]
    with pytest.raises(ValueError, match=rf"^{name} .*{cause}"):
        load(content, name)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("scan.raw", {"shape": (3, 4, 4), "dtype": "u1"}, "has 60 bytes, but its voxels need 48"),
        ("scan.raw", {"shape": (3, 4, 5), "dtype": "u2"}, "has 60 bytes, but its voxels need 120"),
        ("scan.raw", {"shape": (513, 512, 512), "dtype": "u1"}, "over the limit"),
        ("scan.raw", {"shape": (3, 4, 5)}, "pass both"),
        ("scan.raw", {"shape": (3, -1, 5), "dtype": "u1"}, "shape must be three positive integers"),
        ("scan.raw", {"shape": (3, 4, 5), "dtype": "uchar8"}, "dtype must name a NumPy type"),
        ("scan.nii", {"shape": (3, 4, 5), "dtype": "u1"}, "has its own shape and dtype"),
        ("scan.raw", {"axes": "TYX"}, "axes must be Z, Y and X"),
        ("scan.nii", {"axes": "XYZ"}, "Leave out axes"),
        ("scan.raw", {"voxel_size": (1, 0, 1)}, "voxel_size must be three positive numbers"),
    ],
)
def test_options_that_do_not_fit_are_refused(load, name, options, cause):
    with pytest.raises(ValueError, match=cause):
        load(VOXELS.astype("u1").tobytes(), name, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SAME_VOXELS if not name.endswith(".dat")])
def test_a_file_cut_anywhere_is_refused_or_still_holds_every_voxel(load, name):
    for length in range(1, len(SAME_VOXELS[name]), 11):
        try:
            volume = load(SAME_VOXELS[name][:length], name)
        except ValueError as error:
            assert str(error).startswith(name)
        else:
            np.testing.assert_allclose(volume.values, VOXELS / 59, rtol=1e-6)


def test_a_volume_too_big_for_the_free_memory_is_refused(load, monkeypatch):
    monkeypatch.setattr(voxels, "available_memory", lambda: 400)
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


def test_the_sample_scan_stands_upright_with_its_nose_to_the_right():
    volume = load_volume(sample_scan())
    millimetres = torch.tensor([[0.0, 0, -27], [0, 0, 11], [17, 0, 38], [-20, 0, 38]])
    units = volume.low + (volume.high - volume.low) * volume(millimetres / (47 * 2.5 / 2))
    assert units.tolist() == pytest.approx([1940, 40, 40, -1000], abs=40)
