"""Converts a model to a .tflite file or to MLIR, and validates the result against the source model."""

import gc
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tensorkiln.compiler import pass_table, sources
from tensorkiln.compiler.garbage_collection import raise_gc_threshold
from tensorkiln.compiler.lowering import lower_module, lower_tf_ops
from tensorkiln.compiler.pass_manager import run_pipeline
from tensorkiln.compiler.signatures import get_signature
from tensorkiln.converter.quantizer import MODES, Quantizer
from tensorkiln.converter.validation import Reference, get_candidate_shapes
from tensorkiln.dialects import func
from tensorkiln.errors import Error, InputError, UnsupportedError
from tensorkiln.formats.tflite import reader, writer
from tensorkiln.ir import Operation
from tensorkiln.ir.types import F32, Scalar, Tensor, get_storage_type
from tensorkiln.loader import arguments
from tensorkiln.loader.files import Bytes, PathLike
from tensorkiln.loader.source import Source
from tensorkiln.quantization.data import Calibration, read_calls
from tensorkiln.quantization.options import QuantizationOptions
from tensorkiln.quantization.report import Report


def _run_passes(module: Operation, names: Iterable[str]) -> None:
    passes = (*pass_table.build_tfl_export_passes(), *pass_table.build_quantization_passes(QuantizationOptions()))
    run_pipeline(module, [pass_table.get_pass(name, passes) for name in names])


def _print_module(module: Operation) -> bytes:
    from tensorkiln.formats.mlir.printer import print_op

    return print_op(module).encode() + b"\n"


def _parse_module(content: bytes) -> Operation:
    from tensorkiln.formats.mlir.reader import read_model

    return read_model(content, "the converted model")


def _write_tflite(module: Operation) -> bytes:
    _run_passes(module, ["tfl-state-to-variables"])
    return writer.write_model(module)


def _print_lowered(module: Operation) -> bytes:
    lower_module(lowered := module.clone({}))
    return _print_module(lowered)


class Format(NamedTuple):
    passes: tuple[str, ...]  # run after legalization to `tfl`
    write: Callable[[Operation], bytes]
    read: Callable[[bytes], Operation]


FORMATS = {
    "tflite": Format(("tfl-optimize", "tfl-fit-kernels"), _write_tflite, reader.read_model),
    "mlir": Format(("tfl-optimize",), _print_module, _parse_module),
    "stablehlo": Format((), _print_lowered, _parse_module),
}


@raise_gc_threshold()
def convert(
    source: PathLike | Bytes,
    signature: str | None = None,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    shapes: arguments.PartialShapes | None = None,
    *,
    quantize: str | None = None,
    calibration: Calibration | None = None,
    input_type: Any = None,
    output_type: Any = None,
    max_error: float | None = None,
    format: str = "tflite",
    check: bool = True,
    report: Callable[[Report], object] | None = None,
) -> bytes:
    """Returns a model as a .tflite file, or as MLIR text ("mlir" for `tfl` ops, or "stablehlo").

    `quantize` is "int8", "int16", "dynamic" or "float16". The first two need `calibration`, and allow integer inputs
    and outputs. The result is run and compared with its source: a float model that differs is an error, and a
    quantized one's error is passed to `report`, or else printed to stderr. The layers with the largest errors remain
    float until the error is at most `max_error`.
    """
    target = _resolve_choice("format", format, FORMATS)
    mode = None if quantize is None else _resolve_choice("quantize", quantize, MODES)
    io_types = [
        _resolve_io_type(requested, mode.io_types if mode else (F32,), quantize)
        for requested in (input_type, output_type)
    ]
    if max_error is not None and not (mode and check and max_error > 0):
        raise InputError(f"max_error must be positive, and needs quantize and check=True; got {max_error!r}")
    origin = Source(source, signature, inputs, outputs)
    module = sources.read_model(origin)
    with origin.annotate_errors():
        run_pipeline(module, [pass_table.INLINE])
        _narrow_inputs(module, shapes or {}, needs_ranks=format != "mlir")
    # Outside the context manager, so that exceptions from the `calibration` iterable propagate unchanged.
    calls = None if calibration is None else read_calls(calibration, func.get_entry_points(module))
    with origin.annotate_errors():
        original = module.clone({})
        if target.passes or mode:
            _legalize_to_tfl(module, needs_tfl=format == "tflite" or mode is not None)
        _run_passes(module, (("tfl-optimize", "tfl-prepare-quantize") if mode else ()) + target.passes)
        if format == "tflite":
            writer.require_supported_ops(module, exempt=("tk.state", "tk.read_state", "tk.write_state"))
            _choose_default_shapes(module)
        reference = Reference(original, calls, measures_sensitivity=mode is None) if check else None
        del original
        gc.collect(1)  # reference cycles in the source IR keep its weights alive

        def serialize_and_validate(quantized: Operation) -> tuple[bytes, dict[str, float]]:
            content = target.write(quantized)
            return content, reference.measure_errors(quantized, target.read(content)) if reference else {}

        if mode is None:
            content = target.write(module)
            if reference:
                reference.require_equivalent(module, target.read(content))
            return content
        attempt = Quantizer(module, mode, io_types[0], io_types[1], serialize_and_validate).run(calls, max_error)
    (report or (lambda result: print(result, file=sys.stderr)))(attempt.report)
    return attempt.content


def _resolve_choice[Row](option: str, requested: str, choices: dict[str, Row]) -> Row:
    if not isinstance(requested, str) or requested not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {requested!r}")
    return choices[requested]


def _resolve_io_type(requested: Any, allowed: Iterable[Scalar], quantize: str | None) -> Scalar:
    """Resolves `requested` (a type name, or a NumPy or TensorFlow dtype) to one of the `allowed` types."""
    name = (
        "float32"
        if requested is None
        else getattr(requested, "name", None) or getattr(requested, "__name__", requested)
    )
    by_name = {element.dtype.name: element for element in allowed}
    return _resolve_choice(f"with quantize={quantize!r}, the type of inputs and outputs", name, by_name)


def _narrow_inputs(module: Operation, shapes: arguments.PartialShapes, needs_ranks: bool) -> None:
    functions = func.get_entry_points(module).values()
    if not functions:
        raise InputError("the model has no public function")
    arguments.check_input_names(shapes, [info for function in functions for info in get_signature(function).inputs])
    for function in functions:
        narrowed = arguments.refine_shapes(get_signature(function).inputs, shapes)
        for info, argument in zip(narrowed, function.body.arguments, strict=True):
            if get_storage_type(argument.element) is None:
                raise UnsupportedError(f"the input {info.name!r} is a {argument.type}, which is not supported")
            if info.shape is None and needs_ranks:
                raise InputError(f"the rank of the input {info.name!r} is unknown, so specify its shape")
            argument.type = Tensor(info.shape, argument.element)
        func.update_type(function)


def _legalize_to_tfl(module: Operation, needs_tfl: bool) -> None:
    lower_tf_ops(module, pass_table.build_tf_to_tfl_pipeline)
    if needs_tfl and any(op.dialect in ("stablehlo", "chlo") for op in module.walk()):
        raise UnsupportedError("StableHLO cannot be quantized or written as a .tflite file")


def _choose_default_shapes(module: Operation) -> None:
    """Sets `tk.default_shapes`: LiteRT prepares the stored shapes before any resize, and size 1 may be invalid."""
    for key, function in func.get_entry_points(module).items():
        candidates = sorted(get_candidate_shapes(function), key=lambda shapes: sum(map(math.prod, shapes)))
        for static_shapes in (
            candidates if len(candidates) > 1 and "tk.default_shapes" not in function.attributes else ()
        ):
            try:
                lower_module(
                    module.clone({}), [key], dict(zip(func.get_input_names(function), static_shapes, strict=True))
                )
            except Error:
                continue
            function.attributes["tk.default_shapes"] = static_shapes
            break
