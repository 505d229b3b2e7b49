"""The window geometry of a convolution or a pool, read from an op's attributes and permuted to channels-last."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.dialects.stablehlo.shapes import WindowAxis, require
from tensorkiln.dialects.tfl.dimensions import get_constant_ints
from tensorkiln.ir import Operation, Value

CHANNELS_FIRST = ("NCHW", "NCDHW", "CHANNELS_FIRST")
CHANNELS_LAST = ("NHWC", "NDHWC", "CHANNELS_LAST")


def get_channel_axis(op: Operation, rank: int) -> int:
    layout = op["data_format"] if "data_format" in op.definition.attributes else "NHWC"
    if layout not in CHANNELS_FIRST + CHANNELS_LAST:
        raise op.make_unsupported_error(f"the data format {layout}")
    return 1 if layout in CHANNELS_FIRST else rank - 1


class Geometry(NamedTuple):
    """Each tuple has an entry per axis, in the order batch, spatial axes, channel."""

    order: tuple[int, ...]  # the axis in the op's layout for each channels-last axis
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str
    explicit: tuple[tuple[int, int], ...]

    def permute_entries(self, entries: Sequence[int]) -> tuple[int, ...]:
        require(len(entries) == len(self.order), f"{tuple(entries)} must have {len(self.order)} entries")
        return tuple(int(entries[axis]) for axis in self.order)

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))

    @property
    def is_spatial(self) -> bool:
        """Whether the batch and channel axes have stride 1, dilation 1 and no padding."""
        ends = {entries[end] for entries in (self.strides, self.dilations) for end in (0, -1)}
        return ends == {1} and not any(self.explicit[0] + self.explicit[-1])

    def require_convolution(self, x: Value, kernel: Value) -> None:
        require(x.rank == kernel.rank, f"the input {x.type} and the filter {kernel.type} differ in rank")
        require(self.is_spatial, f"strides, dilations and padding must apply to spatial dimensions only, got {self}")

    def get_window_axis(self, axis: int, extent: int, size: int) -> WindowAxis:
        window = WindowAxis(extent, size, self.strides[axis], *self.explicit[axis], dilation=self.dilations[axis])
        if self.padding == "SAME":
            return window.pad_same()
        window.require_extent(window.minimum_extent)
        return window


def get_geometry(op: Operation, rank: int, strides: Sequence[int] | None = None) -> Geometry:
    require(3 <= rank <= 5, f"expected an input of rank 3 to 5, got rank {rank}")
    channel = get_channel_axis(op, rank)
    order = (*(axis for axis in range(rank) if axis != channel), channel)
    require(op["padding"] in ("SAME", "VALID", "EXPLICIT"), f"unknown padding {op['padding']!r}")
    base = Geometry(order, (), (), op["padding"], ())
    paddings = op["explicit_paddings"] if op["padding"] == "EXPLICIT" else (0,) * (2 * rank)
    geometry = base._replace(
        strides=base.permute_entries(strides or op["strides"]),
        dilations=base.permute_entries(op.attributes.get("dilations") or op.attributes.get("rates") or (1,) * rank),
        explicit=tuple(zip(base.permute_entries(paddings[::2]), base.permute_entries(paddings[1::2]), strict=True)),
    )
    require(
        min(geometry.strides + geometry.dilations) > 0 <= min(paddings),
        f"invalid strides {geometry.strides}, dilations {geometry.dilations} or padding {paddings}",
    )
    return geometry


def get_pool_geometry(op: Operation, rank: int, window: Sequence[Value] = ()) -> tuple[Geometry, tuple[int, ...]]:
    """Returns the geometry and the window sizes. MaxPoolV2 passes its sizes and strides as the operands `window`."""
    sizes, strides = map(get_constant_ints, window) if window else (op["ksize"], op["strides"])
    geometry = get_geometry(op, rank, strides)
    require(min(sizes, default=0) > 0, f"the window sizes must be positive, got {sizes}")
    return geometry, geometry.permute_entries(sizes)
