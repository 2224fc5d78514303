"""TIFF stacks. tifffile's series say what the pages mean, and the metadata what a voxel measures."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import PHOTOMETRIC, RESUNIT, TIFF, TiffFile, TiffPage, TiffPageSeries

from labkit.workloads.voxels import Unusable, Voxels, require_usable

# Pages in a row, and an axis with no name, are depth.
_DEPTH = str.maketrans("IQ", "ZZ")
# In these series the pages lie in the file's order. Others, such as OME, list their own.
_IN_FILE_ORDER = ("generic", "uniform", "shaped", "imagej")
_OVERRIDE = 'If they are the slices of one volume, pass axes="ZYX"'
_METRES = {
    **{"pm": 1e-12, "nm": 1e-9, "mm": 1e-3, "cm": 1e-2, "m": 1, "meter": 1, "in": 0.0254, "inch": 0.0254},
    **dict.fromkeys(("um", "µm", "μm", "micron", "microns", "micrometer", r"\u00b5m"), 1e-6),
    **dict.fromkeys(("å", r"\u00c5", "angstrom"), 1e-10),
}
# ImageJ's curves from stored value to units, by its number for each. Numbers 0 to 3 are polynomials.
_CURVES: dict[int, Callable[..., np.ndarray]] = {
    4: lambda x, a, b: a * np.exp(b * x),
    5: lambda x, a, b: a * x**b,
    6: lambda x, a, b: a * np.log(b * np.maximum(x, 0.5)),
    7: lambda x, a, b, c, d: d + (a - d) / (1 + (x / c) ** b),
    11: lambda x, a, b, c: a * np.exp(-b * x) + c,
}
_UNCALIBRATED = 20


def read_tiff(path: Path, axes: str | None) -> Voxels:
    with _raising_logged_errors(), TiffFile(path) as tiff:
        # Each page by its own tags: a series may assume that all are compressed as its first is.
        every_page = [page.aspage() for page in tiff.pages]
        if not tiff.series:
            raise Unusable("holds no image. Copy it again, or let the upload finish.")
        pages = [page for page in every_page if not _is_preview(page)] or every_page
        series = [each for each in tiff.series if not _is_preview(each.keyframe)] or tiff.series
        names, shape = _layout(series, axes)
        parts = _parts(series, pages)
        held, described = sum(part.size for part in parts), math.prod(shape)
        if held < described:
            raise Unusable(f"describes {described:,} voxels, but holds {held:,}. Some slices are missing.")
        if held > described:  # Slices were appended after the first page's description was written.
            shape = (held // math.prod(shape[-2:]), *shape[-2:])
        require_usable(shape if math.prod(shape[:-2]) > 1 else shape[-2:], series[0].dtype, mapped=False)
        # ImageJ and OME use a palette only to tint the display.
        array = _values(parts, use_palette=not (tiff.is_imagej or tiff.is_ome)).reshape(shape)
        metadata = tiff.imagej_metadata or (tiff.shaped_metadata or [{}])[0]
        size = _ome_voxel_size(tiff) or _tagged_voxel_size(pages[0], metadata)
        voxels = _upright(Voxels(array, size), pages[0].tags.valueof("Orientation", 1))
    return _calibrated(voxels, metadata).from_axes(names)


def _is_preview(page: TiffPage) -> bool:
    return page.is_reduced or page.is_mask or page.is_subifd


def _layout(series: Sequence[TiffPageSeries], axes: str | None) -> tuple[str, tuple[int, ...]]:
    """The order of Z, Y and X and the shape, of all the series together."""
    layouts = [_series_layout(each, axes) for each in series]
    names, shape = layouts[0]
    if len(series) == 1:
        return names, shape
    if {each for each, _ in layouts} != {names} or (names != "ZYX" and not axes):
        raise Unusable(f"holds {len(series)} arrays with axes {names}. Save them as one.")
    depths = [shape[0] for _, shape in layouts]
    # Arrays of one shape, saved one after another, could as well be channels or time steps.
    are_alike = series[0].kind == "shaped" and len(set(depths)) == 1 and depths[0] > 1
    if not axes and (are_alike or len({each.name for each in series}) > 1 or series[0].kind == "ome"):
        raise Unusable(f"must be 3-D, but holds {len(series)} separate images. Save only one. {_OVERRIDE}.")
    _require_alike([(shape[1:], each.dtype) for (_, shape), each in zip(layouts, series, strict=True)])
    return names, (sum(depths), *shape[1:])


def _series_layout(series: TiffPageSeries, axes: str | None) -> tuple[str, tuple[int, ...]]:
    kept = [(name, n) for name, n in zip(series.axes, series.shape, strict=True) if n > 1 or name in "YX"]
    names, shape = "".join(name for name, _ in kept).translate(_DEPTH), tuple(n for _, n in kept)
    if len(shape) == 2:
        names, shape = "Z" + names, (1, *shape)
    # tifffile itself writes three or four slices as planes of colour, unless it is told their axes.
    if names == "SYX" and series.kind == "shaped" and '"axes"' not in series.keyframe.description:
        names = "ZYX"
    if sorted(names := axes or names) == list("XYZ") and len(shape) == 3:
        return names, shape
    if others := [(name, n) for name, n in kept if name.translate(_DEPTH) not in "ZYX"]:
        (name, count), hint = others[0], f" {_OVERRIDE}." * (len(shape) == 3)
        what = {"S": "colours", "C": "channels", "T": "time steps"}.get(name)
        what = what or f"steps along its {TIFF.AXES_NAMES.get(name, name)} axis"
        raise Unusable(f"holds {what} ({count}), with shape {shape}. Save one of them as a grey stack.{hint}")
    raise Unusable(f"must be 3-D, but has shape {shape}. Save one channel or time step.")


def _require_alike(slices: Sequence[tuple[tuple[int, ...], np.dtype | None]]) -> None:
    if len(kinds := list(dict.fromkeys(slices))) > 1:
        listing = " and ".join(f"{shape} {dtype}" for shape, dtype in kinds[:2])
        raise Unusable(f"holds slices that differ: {listing}. Save only those of one size and type.")


def _parts(series: Sequence[TiffPageSeries], pages: list[TiffPage]) -> Sequence[TiffPage | TiffPageSeries]:
    """What holds the voxels, in order. A very large or old file has one page's tags for all its slices."""
    if any(each.is_truncated or each.kind == "stk" for each in series):
        return series
    if series[0].kind not in _IN_FILE_ORDER:
        listed = [page for each in series for page in each]
        if len(listed) < len(pages):
            raise Unusable(f"has {len(pages)} pages, but its metadata places {len(listed)}. Save it again.")
        pages = [page.aspage() for page in listed if page is not None]
    _require_alike([(page.shape[-2:], page.dtype) for page in pages])
    return pages


def _values(parts: Sequence[TiffPage | TiffPageSeries], use_palette: bool) -> np.ndarray:
    values, start = np.empty(sum(part.size for part in parts), parts[0].dtype), 0
    for part in parts:
        found = part.asarray().ravel()
        if use_palette and part.keyframe.photometric == PHOTOMETRIC.PALETTE:
            red, green, blue = (np.asarray(part.keyframe.colormap)[:, found.astype(int)] >> 8).astype("u1")
            if (red != green).any() or (red != blue).any():
                raise Unusable("holds colours from a palette. Save it as a grey stack.")
            found = red
        values[start : (start := start + part.size)] = found
    return values


def _ome_voxel_size(tiff: TiffFile) -> tuple[float, ...] | None:
    pixels = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels") if tiff.ome_metadata else None
    if pixels is None:
        return None
    size = [
        float(pixels.get(name, 0)) * _in_units(pixels.get(f"{name}Unit", "µm"), "µm") or math.nan
        for name in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
    ]
    return None if math.isnan(size[1] + size[2]) else tuple(size)


def _tagged_voxel_size(page: TiffPage, metadata: dict) -> tuple[float, ...] | None:
    """From the resolution tags, and ImageJ's description if there is one. An unknown depth is NaN."""
    x, y = (1 / per_unit if per_unit else 1 for per_unit in page.resolution)
    unit, spacing = str(metadata.get("unit", "")), metadata.get("spacing")
    if not isinstance(spacing, int | float) or not spacing:
        if not ("ImageJ" in metadata and unit.lower() in _METRES):
            has_scale = "XResolution" in page.tags and page.resolutionunit != RESUNIT.NONE
            return (math.nan, y, x) if has_scale or x != y else None
        spacing = 1  # ImageJ leaves out a spacing of 1.
    if page.resolutionunit == RESUNIT.CENTIMETER and unit.lower() in _METRES:
        x, y = (side * _in_units("cm", unit) for side in (x, y))
    z_scale, y_scale = (_in_units(metadata.get(name, unit), unit) for name in ("zunit", "yunit"))
    return abs(spacing) * z_scale, y * y_scale, x


def _in_units(unit: str, other: str) -> float:
    """One `unit` in `other`s. NaN where they cannot be compared, as with pixels and microns."""
    ours, theirs = (_METRES.get(str(name).lower(), math.nan) for name in (unit, other))
    return 1 if unit == other else ours / theirs


def _upright(voxels: Voxels, orientation: int) -> Voxels:
    """The Orientation tag says which sides of the picture the first row and column are."""
    if orientation > 4:
        voxels = voxels.from_axes("ZXY")
    y, x = -1 if orientation in (3, 4, 7, 8) else 1, -1 if orientation in (2, 3, 6, 7) else 1
    return voxels._replace(array=voxels.array[:, ::y, ::x])


def _calibrated(voxels: Voxels, metadata: dict) -> Voxels:
    """ImageJ's density calibration. It saves signed values, such as a CT scan's, this way too."""
    curve, dtype = metadata.get("cf", _UNCALIBRATED), voxels.array.dtype
    numbers = [float(metadata[name]) for name in ("c0", "c1", "c2", "c3", "c4") if name in metadata]
    if curve == _UNCALIBRATED or (dtype == np.int16 and numbers == [-(2**15), 1]):  # Already signed.
        return voxels
    if curve == 0 and len(numbers) == 2 and numbers[1]:
        return voxels._replace(intercept=numbers[0], slope=numbers[1])
    if curve not in (1, 2, 3, *_CURVES) or not numbers:
        advice = "Apply it in ImageJ, with Image > Type > 32-bit, and save again."
        raise Unusable(f"has an ImageJ calibration that cannot be applied here (cf={curve}). {advice}")
    function = _CURVES.get(curve, lambda x, *factors: np.polynomial.polynomial.polyval(x, factors))
    values = np.empty(voxels.array.shape, np.float32)
    for target, stored in zip(values, voxels.array, strict=True):
        target[...] = function(stored.astype(float), *numbers)
    return voxels._replace(array=values)


@contextmanager
def _raising_logged_errors() -> Iterator[None]:
    """tifffile only logs a missing or damaged slice, and goes on without it."""
    errors: list[str] = []

    def hold_back(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage())
        return not errors

    logging.getLogger("tifffile").addFilter(hold_back)
    try:
        yield
    finally:
        logging.getLogger("tifffile").removeFilter(hold_back)
        if errors:
            raise ValueError(errors[0])
