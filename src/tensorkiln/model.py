"""Loading and calling a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorkiln.engine import Engine
from tensorkiln.errors import InputError
from tensorkiln.loader import arguments
from tensorkiln.loader.arguments import PartialShapes
from tensorkiln.loader.executable import Executable
from tensorkiln.loader.files import Bytes, PathLike
from tensorkiln.loader.memory import Array
from tensorkiln.loader.signature import Shape, TensorInfo
from tensorkiln.loader.source import Source

Runner = Callable[[Sequence[Array]], Sequence[Array]]
_MAX_RECENT_RUNNERS = 8  # specializations that retain their working memory between calls
_MAX_SHAPE_KEYS = 4096  # combinations of input shapes and dtypes that skip validation


def load(
    source: PathLike | Bytes,
    signature: str | None = None,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    shapes: PartialShapes | None = None,
    threads: int | None = None,
    device: str = "cpu",
    replicas: int = 1,
) -> Model:
    """Reads a .tflite file, SavedModel, GraphDef, MLIR module or Keras file, from a path or from bytes.

    A model whose input shapes are static, as declared or through `shapes`, is compiled now. Any other is compiled at
    its first call with each set of shapes; a recurrent model's lengths share one compilation. `inputs` and `outputs`
    name the boundary nodes of the subgraph to extract from a GraphDef.
    """
    return Model(Source(source, signature, inputs, outputs), shapes, threads, device, replicas)


class Options(NamedTuple):
    shapes: PartialShapes
    threads: int | None
    device: str
    replicas: int


class Model:
    """Call it with arrays, by position, by keyword or in one dict. It returns its outputs by name, in order."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __init__(
        self,
        source: PathLike | Bytes | Source,
        shapes: PartialShapes | None = None,
        threads: int | None = None,
        device: str = "cpu",
        replicas: int = 1,
        *,
        signature: str | None = None,
    ) -> None:
        if not isinstance(source, Source):
            source = Source(source, signature)
        self.options = Options({}, threads, device, replicas)
        self._placement = None if (device, replicas) == ("cpu", 1) else (device, replicas)
        if self._placement:
            from tensorkiln.compiler.placement import check_request

            check_request(device, replicas)
        self._partitioned_runners: dict[object, Runner] = {}
        self.engine = Engine(source, threads)
        self._select_signature(self.engine.get_description()["key"] if signature is None else signature, shapes)

    def _select_signature(self, key: str | None, shapes: PartialShapes | None) -> None:
        engine = self.engine
        with engine.source.annotate_errors():
            if key is None or key not in self.signatures:
                message = "choose a signature" if key is None else f"there is no signature {key!r}"
                raise InputError(f"{message}; the model has {', '.join(self.signatures)}")
            declared, self.outputs = engine.get_signature(key)
            arguments.check_input_names(shapes, declared)
            self.signature, self.inputs = key, arguments.refine_shapes(declared, shapes)
        refined_shapes = {info.name: info.shape or () for info in self.inputs if info.name in (shapes or {})}
        self.options = self.options._replace(shapes=refined_shapes)
        self._input_names = tuple(info.name for info in self.inputs)
        self._output_names = _deduplicate_names(info.name for info in self.outputs)
        self._runners_by_shape_key: dict[object, Runner] = {}
        self._recent_runners: dict[Runner, None] = {}
        static_shapes = [shape for info in self.inputs if (shape := info.static_shape) is not None]
        if len(static_shapes) == len(self.inputs) and not engine.get_value_inputs(key):
            runner = self._get_runner(static_shapes, None)
            if isinstance(runner, Executable) and not runner.extents:
                self.outputs = runner.outputs

    @property
    def signatures(self) -> tuple[str, ...]:
        return tuple(self.engine.get_description()["keys"])

    def with_signature(self, key: str, shapes: PartialShapes | None = None) -> Model:
        """Another signature of the same model, which shares this one's state and threads."""
        sibling = object.__new__(Model)
        vars(sibling).update(vars(self))
        sibling._select_signature(key, shapes)
        return sibling

    def __call__(self, /, *positional: Any, **named: Any) -> dict[str, Array]:
        arrays: Sequence[Any] = positional
        if len(positional) == 1 and type(positional[0]) is not Array and isinstance(positional[0], Mapping):
            arrays, named = (), {**positional[0], **named}
        if named or len(arrays) != len(self._input_names):
            if not arrays and tuple(named) == self._input_names:
                arrays = tuple(named.values())
            else:
                with self.engine.source.annotate_errors():
                    arrays = arguments.bind_arguments(self.inputs, arrays, named)
        runner = self._runners_by_shape_key.get(_get_shape_key(arrays))
        if runner is None:
            arrays, runner = self._prepare_call(arrays)
        try:
            return dict(zip(self._output_names, runner(arrays)))  # noqa: B905
        except InputError, MemoryError:
            with self.engine.source.annotate_errors():
                raise

    def _prepare_call(self, values: Sequence[Any]) -> tuple[list[Array], Runner]:
        """The slow path: validates the inputs, and caches the runner for later calls with the same shape key."""
        with self.engine.source.annotate_errors():
            arrays = list(map(arguments.convert_input, values, self.inputs))
        runner = self._get_runner([array.shape for array in arrays], arrays)
        if len(self._runners_by_shape_key) >= _MAX_SHAPE_KEYS:
            self._runners_by_shape_key = {}
        if not self.engine.get_value_inputs(self.signature):
            self._runners_by_shape_key[_get_shape_key(arrays)] = runner
        self._recent_runners[runner] = None
        for old in list(self._recent_runners)[:-_MAX_RECENT_RUNNERS]:
            self._evict_runner(old)
        return arrays, runner

    def _evict_runner(self, runner: Runner) -> None:
        self._recent_runners.pop(runner, None)
        self._runners_by_shape_key = {
            shape_key: cached for shape_key, cached in list(self._runners_by_shape_key.items()) if cached is not runner
        }
        if isinstance(runner, Executable):
            runner.idle_calls.clear()

    def _get_runner(self, shapes: Sequence[Shape], arrays: Sequence[Array] | None) -> Runner:
        engine = self.engine
        if self._placement is None:
            return engine.get_executable(self.signature, self.inputs, shapes, arrays)
        from tensorkiln.compiler.placement import assign_devices

        request = engine.create_request(self.signature, shapes, arrays)
        with engine.shared.compile_lock, engine.source.annotate_errors():
            if request not in self._partitioned_runners:
                module = engine.compiler.lower_request(request)
                self._partitioned_runners[request] = assign_devices(
                    module, *self._placement, engine.shared, engine.build_executable
                )
        return self._partitioned_runners[request]

    def reset(self) -> None:
        """Resets the model's variables to their initial values."""
        self.engine.shared.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        from tensorkiln import pickling

        source, state = self.engine.source, self.engine.shared.snapshot_state()
        return _restore, (pickling.serialize_model(source, self.signature, self.options._asdict(), state),)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(repr, infos)) for infos in (self.inputs, self.outputs))
        return f"<Model {self.engine.source.name or self.signature} ({inputs}) -> ({outputs})>"


def _restore(*arguments: Any) -> Model:
    """Stored pickles name this function."""
    from tensorkiln import pickling

    data = arguments[0] if len(arguments) == 1 else pickling.migrate_version_1(*arguments)
    source = pickling.restore_source(data)
    model = Model(source, *(data[name] for name in Options._fields), signature=data["signature"])
    model.engine.shared.restore_state(pickling.restore_state(data))
    return model


def _get_shape_key(arrays: Sequence[Any]) -> object:
    """Returns the shapes and dtypes of `arrays`, or None if any item is not a NumPy array."""
    shape_key: tuple[object, ...] = ()
    for array in arrays:
        if type(array) is not Array:
            return None
        shape_key += array.shape, array.dtype
    return shape_key


def _deduplicate_names(names: Iterable[str]) -> tuple[str, ...]:
    """Two outputs may have the same name; the later ones get their index as a suffix."""
    result: dict[str, None] = {}
    for index, name in enumerate(names):
        while name in result:
            name = f"{name}_{index}"
        result[name] = None
    return tuple(result)
