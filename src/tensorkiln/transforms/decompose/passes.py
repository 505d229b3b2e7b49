"""The passes of this package. Each imports its rules only if the module needs them."""

from tensorkiln.ir import Operation
from tensorkiln.ir.types import Quantized, Scalar
from tensorkiln.transforms.decompose.predicates import (
    get_tuple_members,
    has_dynamic_shape,
    has_element,
    has_mixed_types,
    is_resizing_bitcast,
    is_uncommon,
    iter_defined_values,
)


def flatten_tuples(module: Operation) -> None:
    if has_element(module, lambda element: get_tuple_members(element) is not None):
        from tensorkiln.transforms.decompose import tuples

        tuples.decompose_tuples(module)


def expand_quantized_ops(module: Operation) -> None:
    if has_element(module, lambda element: isinstance(element, Quantized)):
        from tensorkiln.transforms.decompose import quantized

        quantized.decompose_quantized(module)


def expand_rare_ops(module: Operation) -> None:
    if any(map(has_dynamic_shape, iter_defined_values(module))) or any(map(is_uncommon, module.walk())):
        from tensorkiln.transforms.decompose import uncommon_ops

        uncommon_ops.decompose_uncommon_ops(module)


def expand_chlo_ops(module: Operation) -> None:
    if any(op.dialect == "chlo" for op in module.walk()):
        from tensorkiln.transforms.decompose import chlo

        chlo.decompose_chlo(module)


def expand_fft(module: Operation) -> None:
    if any(op.name == "stablehlo.fft" for op in module.walk()):
        from tensorkiln.transforms.decompose import fourier

        fourier.decompose_fft(module)


def split_complex_tensors(module: Operation) -> None:
    has_parts = any(op.name in ("stablehlo.real", "stablehlo.imag") for op in module.walk())
    if has_parts or has_element(module, lambda element: isinstance(element, Scalar) and element.kind == "c"):
        from tensorkiln.transforms.decompose import complex

        complex.decompose_complex(module)


def widen_narrow_types(module: Operation) -> None:
    has_narrow = has_element(module, lambda element: isinstance(element, Scalar) and element.arithmetic is not element)
    if has_narrow or any(has_mixed_types(op) or is_resizing_bitcast(op) for op in module.walk()):
        from tensorkiln.transforms.decompose import narrow

        narrow.widen_types(module)
