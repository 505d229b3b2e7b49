"""TensorFlow's `tf.lite.TFLiteConverter`, over `tensorkiln.convert`."""

import enum
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.loader.files import PathLike

if TYPE_CHECKING:
    from tensorkiln.quantization.report import Report


class Optimize(enum.Enum):
    DEFAULT = "DEFAULT"
    OPTIMIZE_FOR_SIZE = "OPTIMIZE_FOR_SIZE"  # these two mean the same as DEFAULT
    OPTIMIZE_FOR_LATENCY = "OPTIMIZE_FOR_LATENCY"


class OpsSet(enum.Enum):
    TFLITE_BUILTINS = "TFLITE_BUILTINS"
    SELECT_TF_OPS = "SELECT_TF_OPS"  # accepted, but has no effect
    TFLITE_BUILTINS_INT8 = "TFLITE_BUILTINS_INT8"
    EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8 = (
        "EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8"
    )


@dataclass
class TargetSpec:
    supported_ops: Iterable[Any] = field(default_factory=lambda: {OpsSet.TFLITE_BUILTINS})
    supported_types: Iterable[Any] = field(default_factory=list)


@dataclass
class RepresentativeDataset:
    input_gen: Callable[[], Iterable[Any]]


class TFLiteConverter:
    """Options may be given as this module's enums or TensorFlow's, and types as NumPy's or TensorFlow's."""

    def __init__(self, source: Any, **selection: Any) -> None:
        self._source, self._selection = source, selection
        self.optimizations: Iterable[Any] = set()
        self.representative_dataset: Any = None
        self.target_spec = TargetSpec()
        self.inference_input_type: Any = None
        self.inference_output_type: Any = None

    @classmethod
    def from_saved_model(
        cls, saved_model_dir: PathLike, signature_keys: Sequence[str] | None = None, tags: Iterable[str] | None = None
    ) -> TFLiteConverter:
        if len(signature_keys or ()) > 1 or set(tags or ["serve"]) != {"serve"}:
            raise UnsupportedError("one signature of the graph with the tag `serve` is converted at a time")
        return cls(saved_model_dir, signature=signature_keys[0] if signature_keys else None)

    @classmethod
    def from_frozen_graph(
        cls,
        graph_def_file: PathLike,
        input_arrays: Sequence[str],
        output_arrays: Sequence[str],
        input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    ) -> TFLiteConverter:
        return cls(graph_def_file, inputs=input_arrays, outputs=output_arrays, shapes=input_shapes)

    @classmethod
    def from_keras_model(cls, model: Any) -> TFLiteConverter:
        """Keras exports the model as a SavedModel, which requires TensorFlow."""
        return cls(model)

    def convert(self) -> bytes:
        if not hasattr(self._source, "export"):
            return self._convert_source(self._source)
        with tempfile.TemporaryDirectory() as directory:
            self._source.export(str(Path(directory, "model")), verbose=False)
            return self._convert_source(Path(directory, "model"))

    def _convert_source(self, source: PathLike) -> bytes:
        from tensorkiln.converter.conversion import convert

        return convert(
            source,
            **self._selection,
            quantize=self._get_quantization_mode(),
            calibration=getattr(self.representative_dataset, "input_gen", self.representative_dataset),
            input_type=self.inference_input_type,
            output_type=self.inference_output_type,
            report=self._check_report,
        )

    def _get_op_sets(self) -> set[OpsSet]:
        return {_get_enum_member(OpsSet, value) for value in self.target_spec.supported_ops}

    def _get_quantization_mode(self) -> str | None:
        sets, types = self._get_op_sets(), {_get_name(value) for value in self.target_spec.supported_types}
        has_optimizations = bool([_get_enum_member(Optimize, value) for value in self.optimizations or ()])
        if OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8 in sets:
            return "int16"
        if OpsSet.TFLITE_BUILTINS_INT8 in sets:
            return "int8"
        if not has_optimizations:
            return None
        return "float16" if "float16" in types else "dynamic" if self.representative_dataset is None else "int8"

    def _check_report(self, report: Report) -> None:
        if report.floats and OpsSet.TFLITE_BUILTINS not in self._get_op_sets():
            names = ", ".join(sorted({location.op for location in report.floats}))
            raise UnsupportedError(
                f"there is no integer kernel for {names}; add TFLITE_BUILTINS to leave such ops float"
            )
        print(report, file=sys.stderr)


def _get_name(value: Any) -> str:
    return str(getattr(value, "name", None) or getattr(value, "__name__", value))


def _get_enum_member(enum_type: Any, value: Any) -> Any:
    if _get_name(value) not in enum_type.__members__:
        raise InputError(f"{enum_type.__name__}.{_get_name(value)} is not supported")
    return enum_type[_get_name(value)]
