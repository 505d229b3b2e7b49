"""The options of the quantization passes."""

from collections.abc import Collection
from dataclasses import dataclass, field

from tensorkiln.ir import Operation
from tensorkiln.ir.types import F32, I8, Scalar
from tensorkiln.quantization.calibrate import Statistics


@dataclass(frozen=True, slots=True)
class QuantizationOptions:
    storage: Scalar = I8  # of the activations
    input_type: Scalar = F32
    output_type: Scalar = F32
    statistics: Statistics = field(default_factory=Statistics)
    float_ops: Collection[Operation] = ()  # not to be quantized
    errors: dict[Operation, float] = field(default_factory=dict)  # receives the relative error that each op adds
