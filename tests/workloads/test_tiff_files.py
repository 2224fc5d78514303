"""Stacks as microscopes, scanners, ImageJ and scripts save them."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from labkit.workloads.loading import load_volume

STACK = np.random.default_rng(0).integers(1, 250, (12, 6, 7)).astype("u2")
BYTES, GREY = STACK.astype("u1"), {"photometric": "minisblack"}
BARE, RAMP = {**GREY, "metadata": None}, np.tile(np.arange(256, dtype="u2") * 257, (3, 1))


def appended(*writes, **file_options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **file_options) as writer:
        for array, options in writes:
            writer.write(array, **options)
    return file.getvalue()


def plain(array=STACK, **options):
    return appended((array, options))


def imagej(array=STACK, axes="ZYX", tags=(), **metadata):
    return appended((array, {"metadata": {"axes": axes, **metadata}, **dict(tags)}), imagej=True)


def ome(array=STACK, axes="ZYX", **metadata):
    return appended((array, {**GREY, "metadata": {"axes": axes, **metadata}}), ome=True)


def described(description, array=STACK, **options):
    """A description on the first page only, and each page written by itself."""
    rest = [(page, {**BARE, **options}) for page in array[1:]]
    return appended((array[0], {**BARE, "description": description}), *rest)


def ome_xml(depth, planes="<TiffData/>"):
    pixels = f'DimensionOrder="XYZCT" Type="uint16" SizeX="7" SizeY="6" SizeZ="{depth}" SizeC="1" SizeT="1"'
    return f'<?xml version="1.0"?><OME><Image><Pixels {pixels}>{planes}</Pixels></Image></OME>'


def by_pillow(pages, **options):
    file = io.BytesIO()
    pages[0].save(file, "TIFF", save_all=True, append_images=pages[1:], **options)
    return file.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "scan.tif").write_bytes(content)
        return load_volume(tmp_path / "scan.tif", **options)

    return load


def assert_holds(volume, expected):
    found = volume.low + (volume.high - volume.low) * volume.values.double().numpy()
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.ptp(expected))


BACKWARDS = "".join(f'<TiffData IFD="{11 - z}" FirstZ="{z}" PlaneCount="1"/>' for z in range(12))
SAME_STACK = {
    **{name: plain(compression=name) for name in ("lzw", "packbits", "zstd", "lzma")},
    "LZW with a predictor": plain(STACK.astype("f4"), compression="lzw", predictor=True),
    "LZW by Pillow": by_pillow([*map(Image.fromarray, STACK)], compression="tiff_lzw"),
    "tiles": plain(tile=(16, 16)),
    "one page deep": plain(tile=(16, 16, 16), volumetric=True),
    "one set of tags": plain(truncate=True),
    "ImageJ with one set of tags": imagej(tags={"truncate": True}),
    "slabs": appended((STACK[:6], {}), (STACK[6:11], {}), (STACK[11], {})),
    "a slab as planes of colour": appended(
        (STACK[:9], {}), (STACK[9:], {"photometric": "rgb", "planarconfig": "separate"})
    ),
    "slabs with no metadata": appended((STACK[:6], BARE), (STACK[6:], {**BARE, "compression": "zlib"})),
    "every other page compressed": appended(
        *((page, {**BARE, "compression": "lzw" if z % 2 else None}) for z, page in enumerate(STACK))
    ),
    "one page compressed": appended(
        *((page, {**BARE, "compression": "zlib" if z == 4 else None}) for z, page in enumerate(STACK))
    ),
    "ImageJ, partly compressed": described("ImageJ=1.54f\nimages=12\nslices=12\n", compression="packbits"),
    "ImageJ, appended to": described("ImageJ=1.54f\nimages=5\nslices=5\n"),
    "ImageJ with no axes": described("ImageJ=1.54f\nimages=12\n"),
    "ImageJ with a tint": imagej(BYTES, tags={"colormap": RAMP * np.array([[1], [0], [0]], "u2")}),
    "a preview first": appended((BYTES[0, :2, :3], {**BARE, "subfiletype": 1}), (STACK, BARE)),
    "a preview last": appended((STACK, {}), (np.zeros((2, 2, 3), "u1"), {"subfiletype": 1})),
    "a pyramid": appended(
        (STACK, {"subifds": 1, "metadata": {"axes": "ZYX"}}),
        (STACK[:, ::2, ::2], {"subfiletype": 1}),
        ome=True,
    ),
    "OME, stored backwards": described(ome_xml(12, BACKWARDS), STACK[::-1]),
    "OME, partly compressed": described(ome_xml(12), compression="zlib"),
    "named axes": plain(STACK.transpose(2, 0, 1), metadata={"axes": "XZY"}),
    "a grey palette": plain(255 - BYTES, photometric="palette", colormap=RAMP[:, ::-1]),
}


@pytest.mark.parametrize("name", SAME_STACK)
def test_every_slice_is_read_in_order(load, name):
    assert_holds(load(SAME_STACK[name]), STACK)


AMBIGUOUS = {
    "channels": (imagej(axes="CYX", mode="composite"), r"channels \(12\)"),
    "OME channels": (ome(axes="CYX"), "channels"),
    "named channels": (plain(metadata={"axes": "CYX"}), "channels"),
    "a film": (imagej(axes="TYX"), "time steps"),
    "an OME film": (ome(axes="TYX"), "time steps"),
    "a spectrum": (plain(metadata={"axes": "EYX"}), "lambda axis"),
    "equal slabs": (appended((STACK[:6], {}), (STACK[6:], {})), "2 separate images"),
    "OME positions": (appended(*((page, {}) for page in STACK), ome=True), "12 separate images"),
    "named images": (appended((STACK[:7], {"metadata": {"name": "a"}}), (STACK[7:], {})), "separate"),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_other_axes_are_depth_only_if_the_user_says_so(load, name):
    content, cause = AMBIGUOUS[name]
    with pytest.raises(ValueError, match=f'{cause}.*axes="ZYX"'):
        load(content)
    assert_holds(load(content, axes="ZYX"), STACK)


UNUSABLE = {
    "channels and depth": (imagej(STACK.reshape(6, 2, 6, 7), "ZCYX"), r"channels \(2\)"),
    "time and depth": (ome(STACK.reshape(2, 6, 6, 7), "TZYX"), r"time steps \(2\)"),
    "two sizes": (appended((STACK, BARE), (STACK[0, :5], BARE)), r"differ: \(6, 7\) uint16 and \(5, 7\)"),
    "two types": (appended((STACK[:7], {}), (BYTES[7:], {})), "differ: .* uint8"),
    "OME with slices missing": (described(ome_xml(14)), "missing"),
    "OME, appended to": (described(ome_xml(5)), "has 12 pages, but its metadata places 5"),
    "ImageJ with slices missing": (described("ImageJ=1.54f\nimages=14\nslices=14\n"), "missing|damaged"),
    "a coloured palette": (plain(BYTES, colormap=RAMP * np.array([[1], [0], [0]], "u2")), "palette"),
    "an unknown calibration": (imagej(cf=21), "cf=21.*32-bit"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_a_stack_that_is_not_one_volume_is_refused(load, name):
    content, cause = UNUSABLE[name]
    with pytest.raises(ValueError, match=cause):
        load(content)


FINE = {"resolution": (4, 2)}
SIDES = {  # Of the box, as (x, y, z). Between the first voxel and the last are 6, 5 and 11 steps.
    "nothing said": (plain(), (1, 1, 1)),
    "ImageJ, not calibrated": (imagej(), (1, 1, 1)),
    "ImageJ": (imagej(tags=FINE, spacing=3, unit="um"), (1.5, 2.5, 33)),
    "ImageJ, downwards": (imagej(tags=FINE, spacing=-3, unit="micron"), (1.5, 2.5, 33)),
    "ImageJ, spacing of 1": (imagej(tags=FINE, unit="\\u00B5m"), (1.5, 2.5, 11)),
    "ImageJ, three units": (
        imagej(tags=FINE, spacing=200, unit="um", yunit="mm", zunit="nm"),
        (1.5, 2500, 2.2),
    ),
    "ImageJ, tags in cm": (
        imagej(tags={"resolution": (4e4, 2e4), "resolutionunit": 3}, spacing=3, unit="um"),
        (1.5, 2.5, 33),
    ),
    "a script's spacing": (plain(**FINE, metadata={"spacing": 3}), (1.5, 2.5, 33)),
    "OME": (ome(PhysicalSizeX=0.25, PhysicalSizeY=0.5, PhysicalSizeZ=3), (1.5, 2.5, 33)),
    "OME, two units": (
        ome(PhysicalSizeX=250, PhysicalSizeXUnit="nm", PhysicalSizeY=0.5, PhysicalSizeZ=3),
        (1.5, 2.5, 33),
    ),
    "OME with no depth": (ome(PhysicalSizeX=0.25, PhysicalSizeY=0.5), (1.5, 2.5, 2.5)),
    "tags alone": (plain(**FINE), (1.5, 2.5, 2.5)),
    "square pixels": (plain(resolution=(300, 300), resolutionunit="inch"), (6, 5, 6)),
}


@pytest.mark.parametrize("name", SIDES)
def test_the_box_has_the_files_proportions_unless_overruled(load, name):
    content, sides = SIDES[name]
    assert load(content).extent == pytest.approx(np.divide(sides, max(sides)))
    assert load(content, voxel_size=(1, 1, 1)).extent == pytest.approx((6 / 11, 5 / 11, 1))


@pytest.mark.parametrize(
    ("content", "units"),
    [
        (imagej(cf=0, c0=-32768.0, c1=1.0, vunit="Gray Value"), STACK - 32768.0),
        (imagej(STACK.astype("i2"), cf=0, c0=-32768.0, c1=1.0), STACK),
        (imagej(cf=0, c0=100, c1=-0.5), 100 - 0.5 * STACK),
        (imagej(cf=1, c0=1, c1=-2, c2=0.01), 1 - 2.0 * STACK + 0.01 * STACK**2),
        (imagej(cf=4, c0=3, c1=0.01), 3 * np.exp(0.01 * STACK)),
        (imagej(cf=7, c0=0, c1=2, c2=100, c3=5), 5 - 5 / (1 + (STACK / 100) ** 2)),
        (imagej(min=20, max=90), STACK),  # Only the display's contrast.
    ],
    ids=range(7),
)
def test_imagejs_calibration_gives_the_units(load, content, units):
    assert_holds(load(content), units)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_pages_stand_as_pillow_shows_them(load, orientation):
    def shown(page):
        image = Image.fromarray(page)
        image.getexif()[274] = orientation
        return np.asarray(ImageOps.exif_transpose(image))

    volume = load(plain(BYTES, extratags=[(274, "H", 1, orientation, False)]))
    assert_holds(volume, np.stack([*map(shown, BYTES)]))
