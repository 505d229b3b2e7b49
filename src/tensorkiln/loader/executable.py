"""One signature of a model, compiled for static shapes, and calling it."""

from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.loader import abi
from tensorkiln.loader.calling import create_builtin_function
from tensorkiln.loader.lengths import infer_output_dimensions
from tensorkiln.loader.library import Library
from tensorkiln.loader.memory import Array, allocate_aligned, get_address
from tensorkiln.loader.shared import SharedResources
from tensorkiln.loader.signature import Shape, Signature

_PAGE_BYTES = 4096
_MAX_COPY_BYTES = 32 << 10  # per tensor; below this, a copy is faster than querying NumPy for an address


class Executable:
    """Extents that are known only at run time come last in `outputs`, and run-time lengths last in `inputs`."""

    def __init__(
        self, library: Library, metadata: abi.LibraryMetadata, weights: Array, state: Array, shared: SharedResources
    ) -> None:
        self.library, self.metadata, self.weights, self.shared = library, metadata, weights, shared
        self.inputs, self.outputs = Signature.from_metadata(metadata["signature"])
        self.extents = metadata["extents"]
        self.lengths = metadata["lengths"]
        self.pool = shared.get_pool_address(library)
        self.state = shared.get_state_block(state, metadata["variables"]) if metadata["variables"] else None
        self.idle_calls: list[Call] = []
        tensors = (*self.inputs, *self.outputs)
        self._copies_arguments = self.lengths or sum(info.nbytes for info in tensors) <= _MAX_COPY_BYTES * len(tensors)

    def create_call(self) -> Call:
        return PaddedCall(self) if self.lengths else Call(self)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """`arrays` must have the inputs' dtypes and, except for run-time lengths, their shapes. Thread-safe."""
        try:
            call = self.idle_calls.pop()
        except IndexError:
            call = self.create_call() if self._copies_arguments else Call(self, has_buffers=False)
        results = call.run_buffered(arrays) if self._copies_arguments else call.run_in_place(arrays)
        self.idle_calls.append(call)
        return results

    def reset(self) -> None:
        self.shared.reset()


class Call:
    """The memory of one call. It does not reference its Executable, so reference counting can free both."""

    def __init__(self, executable: Executable, has_buffers: bool = True) -> None:
        """If `has_buffers` is false, no input or output buffers are allocated, and only `run_in_place` works."""
        metadata, library = executable.metadata, executable.library
        self._shared, self._state, self._errors = executable.shared, executable.state, metadata["errors"]
        self._extents = executable.extents
        self._signature = signature = Signature(executable.inputs, executable.outputs)
        self.inputs, self.outputs = (
            [
                allocate_aligned(info.nbytes).view(info.dtype).reshape(info.static_shape or ())
                for info in infos
                if has_buffers
            ]
            for infos in signature
        )
        arena = allocate_aligned(metadata["arena_bytes"])
        scratch = allocate_aligned(
            abi.compute_scratch_stride(metadata["scratch_bytes"]) * (self._shared.threads if executable.pool else 1)
        )
        self._arena, self._dependencies = arena, (library, executable.weights, scratch)

        self._buffers = [get_address(buffer) for buffer in (*self.inputs, *self.outputs)] or [0] * sum(
            map(len, signature)
        )
        self.frame = frame = np.array([0] * abi.FRAME_WORDS + self._buffers, np.uintp)
        frame[abi.ARENA], frame[abi.SCRATCH] = get_address(arena), get_address(scratch)
        frame[abi.WEIGHTS], frame[abi.POOL] = get_address(executable.weights), executable.pool
        frame[abi.STATE] = get_address(self._state.memory) if self._state else 0
        frame[abi.STOP] = get_address(frame[abi.NEVER_STOP :])
        self._run = create_builtin_function(library, get_address(frame))
        if "run_interruptibly" in library.addresses:
            from tensorkiln.loader.interrupts import make_interruptible

            self._run = make_interruptible(self._run, library, get_address(frame))

    def run(self) -> None:
        """Computes `outputs` from `inputs`."""
        if self._state is None:
            status = self._run()
        else:
            shared = self._shared
            with shared.state_lock:
                if shared.active_block is not self._state:
                    shared.activate_block(self._state)
                status = self._run()
        if status:
            raise InputError(self._errors[status - abi.FIRST_CHECK])

    def get_results(self) -> list[Array]:
        """Returns views of the named outputs, sliced to their run-time extents."""
        return slice_to_extents(self.outputs, self._extents)

    def copy_inputs(self, arrays: Sequence[Array]) -> None:
        """Copies `arrays` to `inputs`."""
        index = 0
        for buffer in self.inputs:  # zip and enumerate would be a tenth of a small model's time
            buffer[...] = arrays[index]
            index += 1  # noqa: SIM113

    def run_buffered(self, arrays: Sequence[Array]) -> list[Array]:
        self.copy_inputs(arrays)
        self.run()
        return list(
            map(np.ndarray.copy, slice_to_extents(self.outputs, self._extents) if self._extents else self.outputs)
        )

    def run_in_place(self, arrays: Sequence[Array]) -> list[Array]:
        """Reads `arrays` without copying them, and writes directly into newly allocated outputs."""
        input_infos, output_infos = self._signature
        inputs = [np.require(array, info.dtype, ("C", "A")) for array, info in zip(arrays, input_infos, strict=True)]
        outputs = [np.empty(info.static_shape or (), info.dtype) for info in output_infos]
        self.frame[abi.FRAME_WORDS :] = [get_address(array) for array in (*inputs, *outputs)]
        try:
            self.run()
        finally:
            self.frame[abi.FRAME_WORDS :] = self._buffers
        return [array.copy() for array in slice_to_extents(outputs, self._extents)] if self._extents else outputs


class PaddedCall(Call):
    """A call whose input buffers are padded to a capacity, with the actual lengths passed at run time."""

    def __init__(self, executable: Executable) -> None:
        super().__init__(executable)
        self._lengths, self._formulas = executable.lengths, executable.metadata["formulas"]
        # Map all pages now: the padding is never written, and a masked load from an unmapped page is very slow.
        for buffer in (self._arena, *self.inputs):
            buffer.reshape(-1).view(np.uint8)[::_PAGE_BYTES].max(initial=0)

    def copy_inputs(self, arrays: Sequence[Array]) -> None:
        for buffer, array in zip(self.inputs, arrays):  # noqa: B905
            buffer[tuple(map(slice, array.shape))] = array
        for buffer, (index, axis) in zip(self.inputs[len(arrays) :], self._lengths):  # noqa: B905
            buffer[...] = arrays[index].shape[axis]

    def infer_extents(self, shapes: Sequence[Shape]) -> None:
        """Sets the run-time extents, so that `get_results` has the shapes of a run on inputs of `shapes`."""
        inferred = infer_output_dimensions(self._formulas, [shapes[index][axis] for index, axis in self._lengths])
        for _, _, index in self._extents:
            self.outputs[index][...] = inferred.get(index, 0)


def slice_to_extents(outputs: list[Array], extents: Sequence[Sequence[int]]) -> list[Array]:
    """Returns the named outputs, sliced to the run-time extents that the trailing outputs contain."""
    named = outputs[: len(outputs) - len({extent for _, _, extent in extents})]
    for index, axis, extent in extents:
        named[index] = named[index][(slice(None),) * axis + (slice(int(outputs[extent])),)]
    return named
