"""One subgraph of an Interpreter: its input shapes, its specialization and its buffers, by tensor index."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import get_dtype
from tensorkiln.engine import Engine
from tensorkiln.errors import Error, ModelError
from tensorkiln.loader.executable import Call, Executable, PaddedCall
from tensorkiln.loader.memory import Array
from tensorkiln.loader.signature import Shape


class Session:
    """`function` is the catalog's entry for it. Methods raise tensorkiln's errors, and LiteRT's for misuse."""

    def __init__(self, engine: Engine, key: str, function: dict[str, Any]) -> None:
        self.engine, self.key, self.function = engine, key, function
        self.details = {tensor["index"]: tensor for tensor in function["tensors"]}
        self.shapes: dict[int, Shape] = {i: tuple(map(abs, self.details[i]["shape"])) for i in function["inputs"]}
        self.variables: dict[int, str] = dict(function["variables"])
        self.buffers: dict[int, Array] = {}  # cleared in place, since the Interpreter references it
        self.input_slots: dict[int, tuple[Array, Shape, np.dtype[Any]]] = {}  # likewise; for `set_tensor`
        self.run: Callable[[], None] = _raise_not_ready
        self._executable: Executable | None = None
        self._call: Call | None = None

    @property
    def is_ready(self) -> bool:
        return self.run is not _raise_not_ready

    def get_shape(self, index: int) -> Shape | None:
        return self.buffers[index].shape if index in self.buffers else self.shapes.get(index)

    def resize_input(self, index: int, shape: Shape) -> None:
        if shape != self.shapes[index]:
            self.shapes[index] = shape
            self.buffers.clear()
            self.input_slots.clear()
            self.run = _raise_not_ready
            if not isinstance(self._call, PaddedCall):  # which probably supports the next length too
                self._executable, self._call = None, None

    def allocate_buffers(self) -> None:
        """Compiles now, unless that needs the inputs' values or their current shapes are only placeholders."""
        if self.is_ready:
            return
        is_compiled = not self.engine.get_value_inputs(self.key) and self._compile_now()
        if is_compiled and not isinstance(self._call, PaddedCall):
            assert self._call
            self.buffers.update(zip(self.function["inputs"], self._call.inputs, strict=True))
            self.run = self._run_and_slice if self._executable and self._executable.extents else self._call.run
        else:
            self.buffers.update({i: np.zeros(n, get_dtype(self.details[i]["dtype"])) for i, n in self.shapes.items()})
            self.run = self._copy_and_run if is_compiled else self._compile_and_run
        self.input_slots.update(
            {index: (x, x.shape, x.dtype) for index, x in self.buffers.items() if index in self.shapes}
        )
        self.reset_variables()

    def _compile_now(self) -> bool:
        try:
            self._bind_executable(None)
        except Error as error:
            is_dynamic = any(-1 in self.details[index]["shape_signature"][1:] for index in self.shapes)
            is_resized = any(shape != tuple(self.details[index]["shape"]) for index, shape in self.shapes.items())
            if type(error) is ModelError and is_dynamic and not is_resized:
                return False
            raise
        return True

    def _bind_executable(self, arrays: Sequence[Array] | None) -> None:
        shapes, declared = [self.shapes[i] for i in self.function["inputs"]], self.engine.get_signature(self.key).inputs
        executable = self.engine.get_executable(self.key, declared, shapes, arrays)
        if self._call is None or executable is not self._executable:
            self._executable, self._call = executable, executable.create_call()
            self._bind_output_buffers(self._call.outputs)
        if isinstance(self._call, PaddedCall):
            self._call.infer_extents(shapes)
            self._bind_output_buffers(self._call.get_results())

    def _bind_output_buffers(self, results: Sequence[Array]) -> None:
        pairs = zip(self.function["results"], results, strict=False)  # run-time extents follow the results
        self.buffers.update({index: array for index, array in pairs if index not in self.shapes})

    def _run_and_slice(self) -> None:
        assert self._call
        self._call.run()
        self._bind_output_buffers(self._call.get_results())

    def _copy_and_run(self) -> None:
        assert self._call
        self._call.copy_inputs([self.buffers[index] for index in self.function["inputs"]])
        self._run_and_slice()

    def _compile_and_run(self) -> None:
        self._bind_executable([self.buffers[index] for index in self.function["inputs"]])
        self._copy_and_run()

    def _get_state(self) -> dict[str, tuple[Array, Array]]:
        """Returns the current and the initial bytes of each variable, by name."""
        if not self.is_ready or self._executable is None or (block := self._executable.state) is None:
            return {}
        with self.engine.shared.state_lock:
            self.engine.shared.activate_block(block)
        byte_ranges = {
            name: slice(offset, offset + size) for name, offset, size in self._executable.metadata["variables"]
        }
        return {name: (block.memory[byte_range], block.initial[byte_range]) for name, byte_range in byte_ranges.items()}

    def get_variable_bytes(self, index: int) -> Array | None:
        return self._get_state().get(self.variables.get(index, ""), (None,))[0]

    def reset_variables(self) -> None:
        """As in LiteRT, this resets `is_variable` tensors, and not resource variables."""
        state = self._get_state() if self.variables else {}
        for current, initial in (state[name] for name in self.variables.values() if name in state):
            current[:] = initial


def _raise_not_ready() -> None:
    raise RuntimeError("Invoke called on model that is not ready: call allocate_tensors() first.")
