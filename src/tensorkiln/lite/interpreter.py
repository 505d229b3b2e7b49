"""LiteRT's Interpreter, over compiled code. It raises what LiteRT's raises: ValueError and RuntimeError.

With a warm cache, running a model neither parses it nor imports the compiler.
"""

import contextlib
import enum
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensorkiln.dtypes import get_dtype
from tensorkiln.engine import Engine
from tensorkiln.errors import Error
from tensorkiln.lite.details import convert_lists_to_arrays, describe_tensor
from tensorkiln.lite.session import Session
from tensorkiln.loader.files import PathLike
from tensorkiln.loader.memory import Array
from tensorkiln.loader.signature import Shape
from tensorkiln.loader.source import Source

if TYPE_CHECKING:
    from tensorkiln.formats.tflite.tensors import File
    from tensorkiln.ir import Operation

Details = dict[str, Any]


class OpResolverType(enum.Enum):
    """Accepted and ignored: there is one set of kernels, whose integer results are those of BUILTIN_REF."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: PathLike, options: dict[str, str] | None = None) -> NoReturn:
    """Raises what LiteRT's does when a delegate fails to load, so that a script's fallback to the CPU runs."""
    raise ValueError(f"Failed to load delegate from {library}: the whole model is compiled for the CPU.")


@contextlib.contextmanager
def _convert_errors(error_type: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError) as error:
        raise error_type(str(error)) from error


def _expose_all_tensors(content: bytes, module: Operation) -> None:
    from tensorkiln.formats.tflite import catalog, reader, tensors

    for op in module.body:
        op.erase()
    for op in reader.read_model(content, catalog.get_computed_tensors(tensors.File(content))).body:
        module.body.insert(op)


class Interpreter:
    def __init__(
        self,
        model_path: PathLike | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        """The options that tune LiteRT's delegates have no effect."""
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise ValueError(f"Unrecognized op resolver type: {experimental_op_resolver_type}")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads >= 1):
            raise ValueError(f"num_threads should be an int >= 1, not {num_threads!r}")
        if model_path and model_content:
            raise ValueError("Can't both provide `model_path` and `model_content`")
        if not (origin := model_path or model_content):
            raise ValueError("`model_path` or `model_content` must be specified.")
        if experimental_delegates:
            raise ValueError("Delegates are not supported: the whole model is compiled for the CPU.")
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points

        with _convert_errors(ValueError):
            source = Source(origin.decode() if model_path and isinstance(origin, bytes) else origin)
            self._exposes_all = bool(experimental_preserve_all_tensors)
            edit = functools.partial(_expose_all_tensors, source.content) if self._exposes_all else None
            self._engine = Engine(source, num_threads or 1, "all tensors" if edit else "", edit)
            with source.annotate_errors():
                self._metadata = self._engine.cache.get_metadata("interpreter", self._read_metadata)
        self._sessions = {
            key: Session(self._engine, key, function) for key, function in self._metadata["functions"].items()
        }
        self._subgraphs = {session.function["subgraph"]: session for session in reversed(self._sessions.values())}
        self._main = self._subgraphs[0]
        self._buffers, self._input_slots = self._main.buffers, self._main.input_slots
        self._views: list[weakref.ref[Array]] = []

    def _read_metadata(self) -> dict[str, Any]:
        from tensorkiln.formats.tflite import catalog

        metadata = catalog.build_model_metadata(self._file, self._exposes_all)
        self._engine.compiler.read_module()  # so that a corrupt file is rejected here, as in LiteRT
        return metadata

    @functools.cached_property
    def _file(self) -> File:
        from tensorkiln.formats.tflite.tensors import File

        return File(self._engine.source.content)

    # Execution.

    def allocate_tensors(self) -> None:
        """Compiles the model for its inputs' current shapes, or loads it from the cache."""
        self._ensure_no_views()
        with _convert_errors(RuntimeError):
            self._main.allocate_buffers()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        self._ensure_no_views()
        extents, index = np.array(tensor_size, np.int32), operator.index(input_index)
        if extents.ndim != 1:
            raise ValueError(f"Shape should be 1D instead of {extents.ndim}.")
        if index not in self._main.shapes:
            raise RuntimeError(f"Cannot resize tensor {index}: the inputs are {list(self._main.shapes)}.")
        shape: Shape = tuple(extents.tolist())
        allowed = list(self._main.details[index]["shape_signature"] or self._main.shapes[index])
        is_compatible = len(shape) == len(allowed) and all(
            old in (-1, new) for old, new in zip(allowed, shape, strict=True)
        )
        if min(shape, default=0) < 0 or (strict and not is_compatible):
            raise RuntimeError(f"Cannot resize tensor {index}, whose signature is {allowed}, to {list(shape)}.")
        self._main.resize_input(index, shape)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        try:
            buffer, shape, dtype = self._input_slots[tensor_index]
            if value.dtype is dtype and value.shape == shape:
                buffer[...] = value
                return
        except KeyError, AttributeError, TypeError:
            pass
        _copy_to_buffer(self._get_buffer(tensor_index, 0), value, self._get_tensor_entry(tensor_index, 0))

    def invoke(self) -> None:
        if self._views:
            self._ensure_no_views()
        try:
            self._main.run()
        except (Error, MemoryError) as error:
            raise RuntimeError(str(error)) from error

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy of an input, an output, a constant or a variable. Other tensors need `preserve_all_tensors`."""
        try:
            if not subgraph_index:
                return self._buffers[tensor_index].copy()
        except KeyError, TypeError:
            pass
        return self._get_buffer(tensor_index, subgraph_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """Returns a function that returns a view of the tensor. No view may be held while the model runs."""

        def get_view() -> Array:
            array = self._get_buffer(tensor_index, 0)
            if not (array.flags.c_contiguous and array.size):
                return array.copy()
            flat = np.frombuffer(array.reshape(-1).view(np.uint8).data, array.dtype)  # the base of all its slices
            self._views = [*(reference for reference in self._views if reference() is not None), weakref.ref(flat)]
            return flat.reshape(array.shape)

        return get_view

    def reset_all_variables(self) -> None:
        if self._main.variables and not self._main.is_ready:
            raise RuntimeError("The variables are unallocated: call allocate_tensors() first.")
        self._main.reset_variables()

    def _ensure_no_views(self) -> None:
        if any(view() is not None for view in self._views):
            raise RuntimeError(
                "There is at least 1 reference to internal data in the interpreter, in the form of a NumPy array or "
                "slice. Hold only the function that tensor() returns."
            )
        self._views = []

    def _get_buffer(self, index: int, subgraph: int) -> Array:
        """Returns the tensor's buffer, without a copy."""
        index, session = self._validate_index(index, subgraph), self._subgraphs.get(subgraph)
        if session and index in session.buffers:
            return session.buffers[index]
        if session and (memory := session.get_variable_bytes(index)) is not None:
            tensor = self._get_tensor_entry(index, subgraph)
            return memory.view(get_dtype(tensor["dtype"])).reshape(tensor["shape"])
        with _convert_errors(ValueError):
            constant = self._file.get_array(self._file.get_subgraph(subgraph)["tensors"][index])
        if constant is not None:
            constant = constant.astype(get_dtype(self._get_tensor_entry(index, subgraph)["dtype"]), copy=False)
            constant.flags.writeable = False
            return constant
        if session and session.is_ready and index not in session.details:
            raise ValueError(
                f"Tensor data is null: tensor {index} is kept only with experimental_preserve_all_tensors."
            )
        raise ValueError("Tensor data is null: the tensor is unallocated. Run allocate_tensors() first.")

    # Model details.

    def num_subgraphs(self) -> int:
        return len(self._metadata["tensor_counts"])

    def get_input_details(self) -> list[Details]:
        return [self._get_details(index) for index in self._main.function["inputs"]]

    def get_output_details(self) -> list[Details]:
        return [self._get_details(index) for index in self._main.function["outputs"]]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        return [self._get_details(index, subgraph_index) for index in range(self._get_tensor_count(subgraph_index))]

    def _get_ops_details(self) -> list[Details]:
        from tensorkiln.formats.tflite.catalog import get_operator_details

        rows = get_operator_details(self._file)
        for row in rows:
            for direction, key in (("inputs", "operand_types"), ("outputs", "result_types")):
                row[key] = [self._get_details(index)["dtype"] for index in row[direction] if index != -1]
                row[direction] = convert_lists_to_arrays(row[direction])
        return rows

    def _get_tensor_count(self, subgraph: int) -> int:
        if not 0 <= operator.index(subgraph) < self.num_subgraphs():
            raise ValueError(f"subgraph_index is out of range: {subgraph}; the model has {self.num_subgraphs()}.")
        return int(self._metadata["tensor_counts"][subgraph])

    def _validate_index(self, index: int, subgraph: int) -> int:
        count = self._get_tensor_count(subgraph)
        if not 0 <= operator.index(index) < count:
            raise ValueError(f"Invalid tensor index {index} exceeds max tensor index {count}")
        return operator.index(index)

    def _get_tensor_entry(self, index: int, subgraph: int) -> dict[str, Any]:
        if (session := self._subgraphs.get(subgraph)) and index in session.details:
            return dict(session.details[index])
        from tensorkiln.formats.tflite.catalog import get_tensor_details

        with _convert_errors(ValueError):
            return get_tensor_details(self._file, subgraph, index)

    def _get_details(self, index: int, subgraph: int = 0) -> Details:
        session = self._subgraphs.get(subgraph)
        return describe_tensor(self._get_tensor_entry(index, subgraph), session.get_shape(index) if session else None)

    # Signatures.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        signatures = {key: session.function["signature"] for key, session in sorted(self._sessions.items())}
        return {
            key: {direction: dict(sorted(tensors.items())) for direction, tensors in signature.items()}
            for key, signature in signatures.items()
            if signature
        }

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self._get_full_signature_list()
        return {
            key: {direction: list(names) for direction, names in directions.items()}
            for key, directions in signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self.get_signature_list())
        if signature_key is None and len(keys) != 1:
            raise ValueError(f"A signature_key is needed, since the model has {len(keys)} signatures: {keys}")
        return SignatureRunner(self, keys[0] if signature_key is None else signature_key)


def _copy_to_buffer(buffer: Array, value: Any, details: Details) -> None:
    array, tensor = np.asarray(value), f"input {details['index']}, name: {details['name']}"
    if not buffer.flags.writeable:
        raise ValueError(f"Cannot set tensor: it is a constant, which is compiled in, for {tensor}")
    if array.dtype.newbyteorder("=") != buffer.dtype:
        actual, expected = array.dtype.name.upper(), buffer.dtype.name.upper()
        raise ValueError(f"Cannot set tensor: Got value of type {actual} but expected type {expected} for {tensor}")
    if array.shape != buffer.shape:
        raise ValueError(
            f"Cannot set tensor: Dimension mismatch. Got {array.shape} but expected {buffer.shape} for {tensor}"
        )
    buffer[...] = array


class SignatureRunner:
    """Runs one signature on named inputs of any shape."""

    def __init__(self, interpreter: Interpreter | None = None, signature_key: str | None = None) -> None:
        if interpreter is None or not signature_key:
            raise ValueError("A SignatureRunner needs an interpreter and a signature_key.")
        signatures = interpreter._get_full_signature_list()
        if signature_key not in signatures:
            raise ValueError(f"Invalid signature_key provided: {signature_key!r}; the model has {list(signatures)}.")
        self._inputs, self._outputs = signatures[signature_key]["inputs"], signatures[signature_key]["outputs"]
        self._session = interpreter._sessions[signature_key]

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        session = self._session
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"Invalid inputs for the signature: expected {list(self._inputs)}, not {list(inputs)}.")
        for name, value in inputs.items():
            session.resize_input(self._inputs[name], np.shape(value))
        with _convert_errors(RuntimeError):
            session.allocate_buffers()
            for name, value in inputs.items():
                _copy_to_buffer(session.buffers[self._inputs[name]], value, session.details[self._inputs[name]])
            session.run()
        return {name: session.buffers[index].copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return self._get_details(self._inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._get_details(self._outputs)

    def _get_details(self, tensors: dict[str, int]) -> dict[str, Details]:
        session = self._session
        return {
            name: describe_tensor(session.details[index], session.get_shape(index)) for name, index in tensors.items()
        }
