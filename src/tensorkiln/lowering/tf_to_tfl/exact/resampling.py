"""Resizing, cropping and warping images."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from tensorkiln.dialects.stablehlo.shapes import require
from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.dimensions import get_constant_ints, get_shape, require_static
from tensorkiln.dialects.tfl.lite import (
    Index,
    add,
    build_op,
    div,
    equal,
    less,
    less_equal,
    logical_and,
    maximum,
    mul,
    select,
    sub,
)
from tensorkiln.ir import Operation, Value
from tensorkiln.ir.limits import check_tensor
from tensorkiln.ir.types import F32, F64, Array, Tensor
from tensorkiln.lowering.tf_to_tfl.exact.basics import build_check, check_range
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()
Taps = tuple[Array, Array]  # for each output position, the input positions that it reads and their weights
CUBIC_STEPS = 1024  # TensorFlow rounds a position to this many steps between two pixels


def _evaluate_cubic(distance: Array, blur: float, sharpness: float) -> Array:
    """Mitchell and Netravali's family of filters."""
    near = [12 - 9 * blur - 6 * sharpness, -18 + 12 * blur + 6 * sharpness, 0, 6 - 2 * blur]
    far = [-blur - 6 * sharpness, 6 * blur + 30 * sharpness, -12 * blur - 48 * sharpness, 8 * blur + 24 * sharpness]
    return np.asarray(np.where(distance < 1, np.polyval(near, distance), np.polyval(far, distance)) / 6)


def _compute_cubic_taps(extent: int, count: int, scale: np.float32, half_pixel: bool) -> Taps:
    steps = np.arange(count, dtype=np.float32)[:, None]
    centers = (steps + 0.5) * scale - 0.5 if half_pixel else steps * scale
    floors, offsets = np.floor(centers), np.arange(-1, 3)
    distance = np.abs(np.rint((centers - floors) * CUBIC_STEPS) / CUBIC_STEPS - offsets)
    positions, weights = floors.astype(int) + offsets, _evaluate_cubic(distance, 0, 0.5 if half_pixel else 0.75)
    if half_pixel:
        weights = weights * ((positions >= 0) & (positions < extent))
        weights /= weights.sum(1, keepdims=True)
    return positions, weights


def _compute_area_taps(extent: int, count: int, scale: np.float32, half_pixel: bool) -> Taps:
    edges = np.arange(count + 1, dtype=np.float32)[:, None] * scale
    positions = np.floor(edges[:-1]).astype(int) + np.arange(math.ceil(scale) + 1)
    overlap = np.minimum(edges[1:], positions + 1) - np.maximum(edges[:-1], positions)
    return _redirect_padding(positions, np.maximum(overlap, 0) / scale, overlap <= 0)


def _redirect_padding(positions: Array, weights: Array, is_padding: Array) -> Taps:
    """Padding taps reuse the largest tap's position and split its weight, since 0 times an infinity is NaN."""
    is_largest = np.arange(weights.shape[1]) == np.abs(weights).argmax(1, keepdims=True)
    is_shared = is_padding | is_largest
    split_weights = weights[is_largest][:, None] / is_shared.sum(1, keepdims=True)
    return np.where(is_shared, positions[is_largest][:, None], positions), np.where(is_shared, split_weights, weights)


def _resample_axis(x: Value, axis: int, positions: Array, weights: Array) -> Value:
    (extent,) = require_static([get_shape(x)[axis]])
    gathered = lite.take(lite.cast(x, F32), positions.clip(0, extent - 1), axis)
    return lite.reduce("sum", mul(gathered, weights.reshape(*weights.shape, *[1] * (3 - axis))), [axis + 1])


def _iter_resized_axes(x: Value, size: Value) -> Iterator[tuple[int, int, int]]:
    """Yields (axis, old extent, new extent) for each axis to resize."""
    for axis, extent, count in zip((1, 2), require_static(get_shape(x)[1:3]), get_constant_ints(size), strict=True):
        require(min(extent, count) > 0, f"cannot resize axis {axis} from size {extent} to {count}")
        check_tensor(Tensor((count + extent, 4), F64))
        yield axis, extent, count


@RULES.op("ResizeBicubic ResizeArea")
def _lower_resize(op: Operation, x: Value, size: Value) -> Results:
    compute_taps = _compute_area_taps if op.name == "tf.ResizeArea" else _compute_cubic_taps
    for axis, extent, count in _iter_resized_axes(x, size):
        corner = int(op["align_corners"] and count > 1)
        scale = np.float32((extent - corner) / (count - corner))
        x = _resample_axis(x, axis, *compute_taps(extent, count, scale, op["half_pixel_centers"]))
    return x


# Each filter's radius, and its weight at a distance within that.
FILTERS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "box": (1, lambda x: np.heaviside(0.5 - x, 0.5)),
    "triangle": (1, lambda x: 1 - x),
    "gaussian": (1.5, lambda x: np.exp(-2 * x**2)),
    "keyscubic": (2, lambda x: _evaluate_cubic(x, 0, 0.5)),
    "mitchellcubic": (2, lambda x: _evaluate_cubic(x, 1 / 3, 1 / 3)),
    "lanczos1": (1, lambda x: np.sinc(x) ** 2),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
}


@RULES.op("ScaleAndTranslate")
def _lower_scale_and_translate(op: Operation, x: Value, size: Value, scales: Value, shifts: Value) -> Results:
    require(op["kernel_type"] in FILTERS, f"unknown kernel_type {op['kernel_type']!r}")
    if scales.constant is None or shifts.constant is None:
        return None
    radius, evaluate_filter = FILTERS[op["kernel_type"]]
    for (axis, extent, count), scale, shift in zip(
        _iter_resized_axes(x, size), scales.constant, shifts.constant, strict=True
    ):
        is_valid = F32.float_format.tiny * radius * 8 < scale < math.inf and math.isfinite(shift)
        require(is_valid, f"expected a finite positive scale and a finite translation, got {scale} and {shift}")
        width = max(1 / scale, 1) if op["antialias"] else 1
        taps = min(2 * math.ceil(radius * width) + 1, extent)
        check_tensor(Tensor((count, taps), F64))
        centers = (np.arange(count, dtype=np.float32)[:, None] + 0.5) * (1 / scale) - shift * (1 / scale)
        positions = np.ceil(centers - radius * width - 0.5).clip(0, extent).astype(int) + np.arange(taps)
        distance = np.abs((positions + 0.5 - centers) / width)
        weights = evaluate_filter(distance) * (
            (distance < radius) & (positions < extent) & (centers >= 0) & (centers <= extent)
        )
        sums = weights.sum(1, keepdims=True)
        x = _resample_axis(
            x, axis, *_redirect_padding(positions, weights / np.where(sums, sums, 1), positions >= extent)
        )
    return x


def interpolate_linear(low: Value, high: Value, fraction: Value) -> Value:
    return add(low, mul(sub(high, low), fraction))


def _gather_pixels(images: Value, image_indices: Value, rows: Value, columns: Value) -> Value:
    """Gathers the pixels at the truncated `rows` and `columns`; `image_indices` selects each plane's image."""
    batch, height, width, channels = lite.get_extents(images)
    flat_rows = add(mul(lite.reshape(image_indices, [-1, 1, 1]), height), lite.index(rows))
    flat = lite.reshape(lite.cast(images, F32), [lite.multiply_indices([batch, height, width]), channels])
    return lite.take(flat, add(mul(flat_rows, width), lite.index(columns)), 0)


def _interpolate_bilinear(read_pixels: Callable[[Value, Value], Value], y: Value, x: Value) -> Value:
    (top, bottom), (left, right) = ([build_op(name, coordinate) for name in ("floor", "ceil")] for coordinate in (y, x))
    upper, lower = (
        interpolate_linear(read_pixels(row, left), read_pixels(row, right), lite.expand_dims(sub(x, left), 3))
        for row in (top, bottom)
    )
    return interpolate_linear(upper, lower, lite.expand_dims(sub(y, top), 3))


@RULES.op("CropAndResize")
def _lower_crop_and_resize(op: Operation, images: Value, boxes: Value, image_indices: Value, size: Value) -> Results:
    image_count, height, width, _ = lite.get_extents(images)
    build_check(less(build_op("abs", boxes), math.inf), f"the boxes at {op.location} must be finite")
    check_range(image_indices, image_count, f"a box index at {op.location} is out of range")
    top, left, bottom, right = (lite.reshape(edge, [-1, 1, 1]) for edge in lite.unpack(boxes, 1, 4))

    def compute_coordinates(
        start: Value, stop: Value, extent: Index, count: int, shape: tuple[int, int]
    ) -> tuple[Value, Value]:
        last = lite.cast(sub(lite.index(extent), 1), F32)
        if count > 1:
            step = div(mul(sub(stop, start), last), count - 1)
            coordinate = add(mul(start, last), mul(step, np.arange(count).reshape(shape)))
        else:
            coordinate = mul(mul(add(start, stop), 0.5), last)
        inside = logical_and(less_equal(0, coordinate), less_equal(coordinate, last))
        return select(inside, coordinate, 0), inside

    read_pixels = functools.partial(_gather_pixels, images, image_indices)
    rows, columns = get_constant_ints(size)
    require(min(rows, columns) > 0, f"crop_size must be positive, got {(rows, columns)}")
    check_tensor(Tensor((rows, columns, 8), F64))
    (y, y_inside), (x, x_inside) = (
        compute_coordinates(top, bottom, height, rows, (-1, 1)),
        compute_coordinates(left, right, width, columns, (1, -1)),
    )
    crops = (
        read_pixels(add(y, 0.5), add(x, 0.5)) if op["method"] == "nearest" else _interpolate_bilinear(read_pixels, y, x)
    )
    return select(lite.expand_dims(logical_and(y_inside, x_inside), 3), crops, op["extrapolation_value"])


def _map_coordinates(coordinate: Value, extent: Value, mode: str) -> Value:
    """Maps out-of-range `coordinate` values into the image, according to the fill `mode`."""
    last = sub(extent, 1)
    if mode == "REFLECT":
        cycle = build_op("floor_mod", coordinate, mul(extent, 2))
        coordinate = select(less(cycle, extent), cycle, sub(add(extent, last), cycle))
    elif mode == "WRAP":
        periods = build_op("floor_div", build_op("abs", coordinate), maximum(last, 1))
        coordinate = add(
            coordinate,
            mul(
                extent,
                select(less(coordinate, 0), add(periods, 1), select(less(last, coordinate), mul(periods, -1), 0)),
            ),
        )
    return coordinate if mode == "CONSTANT" else lite.clamp(coordinate, 0, last)


@RULES.op("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _lower_projective_transform(
    op: Operation, images: Value, transforms: Value, size: Value, fill_value: Value | None = None
) -> Results:
    require(op["fill_mode"] in ("CONSTANT", "NEAREST", "REFLECT", "WRAP"), f"unknown fill_mode {op['fill_mode']!r}")
    if images.element is F64:
        raise op.make_unsupported_error("an image of f64")
    batch, *extents, _ = lite.get_extents(images)
    height, width = (lite.cast(lite.index(extent), F32) for extent in extents)
    row, column = (
        lite.align_to_axis(lite.cast(lite.iota(lite.extract_element(size, axis)), F32), axis, 2) for axis in (0, 1)
    )
    terms = [lite.reshape(term, [-1, 1, 1]) for term in lite.unpack(transforms, 1, 8)]
    x, y, projection = (
        add(add(mul(a, column), mul(b, row)), c) for a, b, c in (terms[:3], terms[3:6], (*terms[6:], 1))
    )
    y, x = (
        _map_coordinates(div(coordinate, projection), extent, op["fill_mode"])
        for coordinate, extent in ((y, height), (x, width))
    )

    def read_pixels(y: Value, x: Value) -> Value:
        inside = logical_and(
            logical_and(less_equal(0, y), less(y, height)), logical_and(less_equal(0, x), less(x, width))
        )
        pixels = _gather_pixels(images, lite.iota(batch), select(inside, y, 0), select(inside, x, 0))
        return select(lite.expand_dims(inside, 3), pixels, fill_value or 0)

    if op["interpolation"] == "NEAREST":
        warped = read_pixels(
            *(
                mul(build_op("sign", coordinate), build_op("floor", add(build_op("abs", coordinate), 0.5)))
                for coordinate in (y, x)
            )
        )
    else:
        warped = _interpolate_bilinear(read_pixels, y, x)
    return lite.cast(select(lite.expand_dims(equal(projection, 0), 3), fill_value or 0, warped), images.element)
