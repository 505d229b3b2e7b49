"""Color space conversions and color adjustments."""

from tensorkiln.dialects.tfl import lite
from tensorkiln.dialects.tfl.lite import add, build_op, div, equal, less, maximum, minimum, mul, select, sub
from tensorkiln.ir import Operation, Value
from tensorkiln.lowering.tf_to_tfl.exact.resampling import interpolate_linear
from tensorkiln.lowering.tf_to_tfl.legalizer import Legalizer, Results

RULES = Legalizer()


def _convert_to_hsv(images: Value) -> tuple[Value, Value, Value]:
    red, green, blue = lite.unpack(images, images.rank - 1, 3)
    value = maximum(maximum(red, green), blue)
    chroma = sub(value, minimum(minimum(red, green), blue))

    def compute_hue(first: Value, second: Value, sector: int) -> Value:
        return div(add(div(sub(first, second), chroma), sector), 6)

    hue = select(equal(green, value), compute_hue(blue, red, 2), compute_hue(red, green, 4))
    hue = select(less(0, chroma), select(equal(red, value), compute_hue(green, blue, 0), hue), 0)
    return select(less(hue, 0), add(hue, 1), hue), select(less(0, value), div(chroma, value), 0), value


def _convert_to_rgb(hue: Value, saturation: Value, value: Value) -> Value:
    distance = build_op("abs", sub(mul(lite.expand_dims(hue, -1), 6), [3, 2, 4]))
    saturated_rgb = lite.clamp(add(mul(distance, [1, -1, -1]), [-1, 2, 2]), 0, 1)
    return mul(add(mul(sub(saturated_rgb, 1), lite.expand_dims(saturation, -1)), 1), lite.expand_dims(value, -1))


@RULES.op("RGBToHSV")
def _lower_rgb_to_hsv(op: Operation, images: Value) -> Results:
    return lite.pack(_convert_to_hsv(images), images.rank - 1)


@RULES.op("HSVToRGB")
def _lower_hsv_to_rgb(op: Operation, images: Value) -> Results:
    return _convert_to_rgb(*lite.unpack(images, images.rank - 1, 3))


@RULES.op("AdjustSaturation")
def _adjust_saturation(op: Operation, images: Value, factor: Value) -> Results:
    hue, saturation, value = _convert_to_hsv(images)
    return _convert_to_rgb(hue, lite.clamp(mul(saturation, lite.cast(factor, images.element)), 0, 1), value)


@RULES.op("AdjustHue")
def _adjust_hue(op: Operation, images: Value, delta: Value) -> Results:
    """Preserves the minimum and maximum channel values, even if they are negative."""
    min_channel = lite.reduce("reduce_min", images, [-1], keep_axes=True)
    hue, saturation, value = _convert_to_hsv(sub(images, min_channel))
    return add(
        _convert_to_rgb(build_op("floor_mod", add(hue, lite.cast(delta, images.element)), 1), saturation, value),
        min_channel,
    )


@RULES.op("AdjustContrastv2")
def _adjust_contrast(op: Operation, images: Value, factor: Value) -> Results:
    return interpolate_linear(
        lite.reduce("mean", images, [-3, -2], keep_axes=True), images, lite.cast(factor, images.element)
    )
