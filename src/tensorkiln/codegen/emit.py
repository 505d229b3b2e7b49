"""The pass from the dispatch dialect to the kernel dialect: a function for each distinct kernel, and the entry
points that launch them."""

from dataclasses import dataclass

import numpy as np

from tensorkiln.codegen import elementwise
from tensorkiln.codegen.backend import Backend
from tensorkiln.codegen.fusion.outlining import DispatchRegion
from tensorkiln.codegen.kernel import apply_start_indices
from tensorkiln.codegen.memory import Buffer, View, get_condition, get_entries, get_nested_blocks, get_steps, get_views
from tensorkiln.codegen.program import CONSTANTS, KERNEL_PARAMETERS, Allocation, Entry, Launch, Program
from tensorkiln.dialects import dispatch
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Block, Operation, Value
from tensorkiln.ir.types import I32, I64, U64, Array
from tensorkiln.loader import abi

MIN_WEIGHT_BYTES = 1024  # a smaller constant is linked into the library


@dataclass(frozen=True, slots=True)
class _KernelCall:
    symbol: str
    arguments: list[View]
    task_count: int
    is_parallel: bool
    launch_index: int


def emit_kernels(module: Operation, backend: Backend, profile: bool = False) -> None:
    """`Program.from_module` reads the result. With `profile`, the entry points report each launch to the tracer."""
    entries, declarations = get_entries(module), [op for op in module.body if op.name == "tk.state"]
    for op in module.body:
        op.detach()
    program = Program(backend, module)
    for op in sorted(declarations, key=lambda op: op["name"]):
        program.state.add_array(op["initial"])
        program.state_names.append(op["name"])
    emitter = _Emitter(program, backend, profile)
    for entry in entries:
        emitter.emit_entry(entry)
    for blob in (program.weights, program.constants, program.state):
        if blob.size:
            blob.add_array(np.zeros(abi.ALIGNMENT, np.uint8))  # for kernels that read a few bytes past a buffer
    program.store_attributes()


def _compute_fingerprint(function: Operation) -> tuple[object, ...]:
    """Equal for functions that differ only in the identity of their values."""
    numbers: dict[Value, int] = {}
    tokens: list[object] = []
    for op in function.walk():
        for value in (*op.results, *(x for region in op.regions for x in region.block.arguments)):
            numbers[value] = len(numbers)
            tokens.append(value.type)
        tokens.append(op.name)
        tokens += [numbers[operand] for operand in op.operands]
        tokens += [x.tobytes() if isinstance(x, np.ndarray) else x for x in op.attributes.values()]
    return tuple(tokens)


def _describe_dispatch(op: Operation) -> str:
    """The first word becomes the prefix of the kernel's symbol."""
    if op.name == "dispatch.tiles":
        layers = [step for step in get_steps(op.body) if step.name == "dispatch.run" and DispatchRegion(step).root]
        return f"tiles {np.prod(op['counts'])} of: {'; '.join(map(_describe_dispatch, layers))}"
    if op.name != "dispatch.run":
        return op.name.removeprefix("dispatch.")
    region = DispatchRegion(op)
    operand = f"{region.root.operands[0].type} " if region.root else ""
    names = " ".join(dict.fromkeys(nested.name.partition(".")[2] for nested in region.ops))
    return f"{op['generator']} {operand}-> {region.ops[-1].results[0].type}: {names}".replace("tensor", "")


class _Emitter:
    def __init__(self, program: Program, backend: Backend, profile: bool) -> None:
        self._program, self._backend, self._profile = program, backend, profile
        self._pointer_bytes = program.target.family.pointer_bytes
        self._state_offsets = {name: offset for name, offset, _ in program.get_variables()}
        self._symbols: dict[object, str] = {}  # by fingerprint
        self._calls: dict[Operation, _KernelCall] = {}
        self._writers: dict[Buffer, list[int]] = {}  # launch indices
        self._constant_offsets: dict[object, int] = {}

    def emit_entry(self, entry: Operation) -> None:
        program = self._program
        if entry["arena_bytes"] is None:
            raise entry.make_error("its arena has not been assigned; run dispatch-assign-arena first")
        program.arena_bytes = max(program.arena_bytes, entry["arena_bytes"])
        temporaries = (op for op in entry.body if op.name == "dispatch.alloc" and op["lifetime"])
        program.allocations += [Allocation(op["offset"], op["bytes"], *op["lifetime"]) for op in temporaries]
        program.entries.append(Entry(entry["sym_name"], f"entry_{len(program.entries)}", entry["input_count"]))
        self._emit_kernels(entry.body)
        with k.function(program.code, program.entries[-1].symbol, [POINTER] * 3, I32) as function:
            self._frame, inputs, outputs = function.body.arguments
            self._pointer_tables = {"input": inputs, "output": outputs}
            max_argument_count = max((len(call.arguments) for call in self._calls.values()), default=1)
            self._argument_table = k.stack(max_argument_count * self._pointer_bytes)
            self._frame_fields = {field: self._load_pointer(self._frame, field) for field in range(abi.STOP + 1)}
            self._emit_steps(entry.body)
            self._emit_trace_mark(-1)
            k.emit_return(k.constant(0, I32))

    def _emit_kernels(self, block: Block) -> None:
        for step in get_steps(block):
            if step.name in dispatch.DISPATCHES:
                self._calls[step] = self._emit_kernel(step)
            for nested_block in get_nested_blocks(step):
                self._emit_kernels(nested_block)

    def _emit_kernel(self, op: Operation) -> _KernelCall:
        program, description = self._program, _describe_dispatch(op)
        if op["schedule"] is None:
            raise op.make_error("it has no schedule; run dispatch-assign-schedules first")
        with k.function(None, "", KERNEL_PARAMETERS) as function:
            kernel = self._backend.emit_kernel(function.body, op)
        kernel.insert_prologue()
        if (symbol := self._symbols.get(fingerprint := _compute_fingerprint(function))) is None:
            symbol = self._symbols[fingerprint] = f"{description.split()[0]}_{len(self._symbols)}"
            function.attributes["name"] = symbol
            program.code.body.insert(function)
        inputs, outputs = get_views(op)
        producers = tuple(sorted({index for view in inputs for index in self._writers.get(view.buffer, ())}))
        for view in outputs:
            self._writers.setdefault(view.buffer, []).append(len(program.launches))
        cost = int(kernel.multiplies), kernel.count_bytes(op), kernel.multiplies_per_cycle
        program.launches.append(Launch(symbol, description, op.location, *cost, producers))
        program.scratch_bytes = max(program.scratch_bytes, kernel.scratch_bytes)
        launch_index = len(program.launches) - 1
        return _KernelCall(symbol, list(kernel.arguments), kernel.task_count, kernel.is_parallel, launch_index)

    # The code of an entry point.

    def _load_pointer(self, table: Value, index: int) -> Value:
        return k.load(table + index * self._pointer_bytes, POINTER)

    def _emit_constant_address(self, array: Array) -> Value:
        is_weight = array.nbytes >= MIN_WEIGHT_BYTES
        key = (array.ctypes.data, array.shape, array.strides) if is_weight else array.tobytes(), array.dtype
        if key not in self._constant_offsets:
            self._constant_offsets[key] = (self._program.weights if is_weight else self._program.constants).add_array(
                array
            )
        return (self._frame_fields[abi.WEIGHTS] if is_weight else k.address(CONSTANTS)) + self._constant_offsets[key]

    def _emit_address(self, view: View) -> Value:
        buffer = view.buffer.op
        match view.buffer.kind:
            case "constant":
                base = self._emit_constant_address(buffer["value"])
            case "state":
                base = self._frame_fields[abi.STATE] + self._state_offsets[buffer["name"]]
            case "alloc":
                base = self._frame_fields[abi.ARENA] + buffer["offset"]
            case kind:
                base = self._load_pointer(self._pointer_tables[kind], buffer["index"])
        return apply_start_indices(base + view.layout.offset * view.element.size, view, self._emit_address)

    def _load_condition(self, step: Operation) -> Value:
        view = get_condition(step)
        return elementwise.load(self._emit_address(view), view.element)

    def _emit_trace_mark(self, launch_index: int) -> None:
        if self._profile:
            k.call("trace", self._frame, k.constant(launch_index, I32))

    def _emit_steps(self, block: Block) -> None:
        for step in get_steps(block):
            match step.name:
                case "dispatch.while":
                    self._emit_while(step)
                case "dispatch.switch":
                    self._emit_switch(step)
                case "dispatch.check":
                    with k.emit_if(~self._load_condition(step)):
                        k.emit_return(k.constant(abi.FIRST_CHECK + len(self._program.errors), I32))
                    self._program.errors.append(step["message"])
                case _:
                    self._emit_launch(self._calls[step])

    def _emit_launch(self, call: _KernelCall) -> None:
        self._emit_trace_mark(call.launch_index)
        for index, view in enumerate(call.arguments):
            k.store(self._argument_table + index * self._pointer_bytes, self._emit_address(view))
        if call.is_parallel:
            k.call("parallel", self._frame, k.address(call.symbol), self._argument_table, k.constant(call.task_count))
        else:
            task_range = k.constant(0), k.constant(call.task_count)
            k.call(call.symbol, self._argument_table, *task_range, self._frame_fields[abi.SCRATCH])

    def _emit_while(self, step: Operation) -> None:
        condition_block, body = get_nested_blocks(step)
        with k.emit_do_while() as continue_if:
            self._emit_steps(condition_block)
            with k.emit_if(condition := self._load_condition(step)):
                self._emit_steps(body)
                with k.emit_if(k.load(self._frame_fields[abi.STOP], I32, ordering="monotonic").not_equals(0)):
                    k.emit_return(k.constant(abi.INTERRUPTED, I32))
            continue_if(condition)

    def _emit_switch(self, step: Operation) -> None:
        branches = get_nested_blocks(step)
        selector = k.minimum(k.convert(k.convert(self._load_condition(step), I64), U64), len(branches) - 1)
        for index, branch in enumerate(branches):
            with k.emit_if(selector.equals(index)):
                self._emit_steps(branch)
