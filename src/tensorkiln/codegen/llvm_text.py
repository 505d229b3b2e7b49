"""Writes kernel functions as LLVM's textual IR."""

import functools
import struct
from collections.abc import Callable, Sequence

from tensorkiln.codegen.target import Target
from tensorkiln.dialects.kernel import POINTER
from tensorkiln.ir import OPS, Block, Operation, Value
from tensorkiln.ir.types import F32, F64, INDEX, Scalar, Type, Vector

# By the kind of number: float, signed, unsigned.
INSTRUCTIONS = {
    "k.add": ("fadd", "add", "add"),
    "k.subtract": ("fsub", "sub", "sub"),
    "k.multiply": ("fmul", "mul", "mul"),
    "k.divide": ("fdiv", "sdiv", "udiv"),
    "k.remainder": ("", "srem", "urem"),
    "k.shift_left": ("", "shl", "shl"),
    "k.shift_right": ("", "ashr", "lshr"),
    "k.and": ("", "and", "and"),
    "k.or": ("", "or", "or"),
    "k.xor": ("", "xor", "xor"),
}
INTRINSICS = {
    "k.maximum": ("", "smax", "umax"),
    "k.minimum": ("", "smin", "umin"),
    "k.abs": ("fabs", "abs", ""),
    "k.sqrt": ("sqrt", "", ""),
    "k.fma": ("fma", "", ""),
    "k.floor": ("floor", "", ""),
    "k.ceil": ("ceil", "", ""),
    "k.round_even": ("rint", "", ""),
    "k.popcount": ("", "ctpop", "ctpop"),
    "k.leading_zeros": ("", "ctlz", "ctlz"),
}
COMPARISONS = {
    "EQ": ("fcmp oeq", "icmp eq", "icmp eq"),
    "NE": ("fcmp une", "icmp ne", "icmp ne"),
    **{
        direction: (f"fcmp o{direction.lower()}", f"icmp s{direction.lower()}", f"icmp u{direction.lower()}")
        for direction in ("LT", "LE", "GT", "GE")
    },
}
RARE_BRANCH_WEIGHTS = ', !prof !{!"branch_weights", i32 1, i32 1000000000}'
FLOATS = {F32: "float", F64: "double"}
FUNCTION_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins"'


def _get_kind_index(element: Scalar) -> int:
    return 0 if element in FLOATS else 1 if element.kind == "i" else 2


def format_module(module: Operation, target: Target) -> str:
    """Symbols that the module uses but does not define are left to the linker."""
    declarations: dict[str, str] = {}
    functions = {op["name"]: FunctionWriter(target, declarations).write_function(op) for op in module.body}
    undefined = [text for name, text in declarations.items() if name not in functions]
    return "\n".join([f'target triple = "{target.triple}"', *undefined, *functions.values()])


def _get_bit_width(element: Scalar, index_bits: int) -> int:
    return index_bits if element is INDEX else 1 if element.kind == "b" else 8 * element.size


@functools.cache
def _format_type(type: Type | None, index_bits: int) -> str:
    if isinstance(type, Vector):
        return f"<{type.lanes} x {_format_type(type.element, index_bits)}>"
    if isinstance(type, Scalar):
        return FLOATS.get(type) or f"i{_get_bit_width(type, index_bits)}"
    return "ptr" if type else "void"


class FunctionWriter:
    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.index_bits = 8 * target.family.pointer_bytes
        self.attributes = f'{FUNCTION_ATTRIBUTES} "tune-cpu"="{target.cpu}"'
        self.declarations = declarations
        self.names: dict[Value, str] = {}
        self.lines: list[str] = []
        self.stack: list[str] = []
        self.count = 0
        self.label = "entry"

    def write_function(self, function: Operation) -> str:
        parameters = ", ".join(
            f"{self.format_type(value.type)} {self.define_value(value)}" for value in function.body.arguments
        )
        self.write_block(function.body)
        linkage = "dso_local" if function["exported"] else "internal"
        head = f'define {linkage} {self.format_type(function["result"])} @"{function["name"]}"({parameters})'
        last = "unreachable" if function["result"] else "ret void"
        return "\n".join([f"{head} {self.attributes} {{", "entry:", *self.stack, *self.lines, last, "}"])

    def format_type(self, type: Type | None) -> str:
        return _format_type(type, self.index_bits)

    def format_operands(self, *values: Value) -> str:
        return ", ".join([f"{_format_type(value.type, self.index_bits)} {self.names[value]}" for value in values])

    def create_name(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def define_value(self, value: Value) -> str:
        self.names[value] = name = f"%{self.create_name()}"
        return name

    def write_temporary(self, instruction: str) -> str:
        self.lines.append(f"%{(name := self.create_name())} = {instruction}")
        return f"%{name}"

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def write_block(self, block: Block) -> Sequence[Value]:
        """Writes the ops of `block`, and returns the operands of its yield."""
        for op in block:
            if op.name == "k.yield":
                return op.operands
            instruction = _WRITERS[op.name](self, op)
            if instruction is not None:
                self.lines.append(f"{self.define_value(op.results[0])} = {instruction}" if op.results else instruction)
        return ()

    def format_call(self, name: str, result: Type | None, values: Sequence[Value], flag: str = "") -> str:
        types = [self.format_type(value.type) for value in values] + ["i1"] * bool(flag)
        if name in _OVERLOADED:
            widest = (
                self.format_type(result or values[0].type).strip("<>").replace("float", "f32").replace("double", "f64")
            )
            name += "." + ("v" if " x " in widest else "") + widest.replace(" x ", "") + _OVERLOADED[name]
        self.declarations[name] = f'declare {self.format_type(result)} @"{name}"({", ".join(types)})'
        return f'call {self.format_type(result)} @"{name}"({self.format_operands(*values)}{flag})'

    # One method per op or family of ops. Each returns its last instruction, or None if it has written them all.

    def write_constant(self, op: Operation) -> None:
        value, array = op.results[0], op.attributes["value"]
        if value.type is POINTER:
            self.names[value] = "null"
            return
        element = value.scalar
        if element in FLOATS:
            numbers = ["0x" + struct.pack(">d", number).hex().upper() for number in array.ravel().tolist()]
        else:
            numbers = [str(number) for number in array.ravel().view(f"i{element.size}").tolist()]
        scalar = self.format_type(element)
        if value.lanes == 1:
            self.names[value] = numbers[0]
        elif len(numbers) == 1:
            self.names[value] = f"splat ({scalar} {numbers[0]})"
        else:
            self.names[value] = "<" + ", ".join(f"{scalar} {number}" for number in numbers) + ">"

    def write_address(self, op: Operation) -> None:
        name = op["symbol"]
        self.declarations.setdefault(name, f'@"{name}" = external hidden constant [0 x i8]')
        self.names[op.result] = f'@"{name}"'

    def write_binary(self, op: Operation) -> str:
        x, y = op.operands
        return f"{INSTRUCTIONS[op.name][_get_kind_index(x.scalar)]} {self.format_operands(x)}, {self.names[y]}"

    def write_elementwise_intrinsic(self, op: Operation) -> str:
        x = op.operands[0]
        if name := INTRINSICS[op.name][_get_kind_index(x.scalar)]:
            return self.format_call(f"llvm.{name}", x.type, op.operands, ", i1 0" if name in ("abs", "ctlz") else "")
        order = "ogt" if op.name == "k.maximum" else "olt"
        condition = self.write_temporary(f"fcmp {order} {self.format_operands(x)}, {self.names[op.operands[1]]}")
        return (
            f"select {f'<{x.lanes} x i1>' if x.lanes > 1 else 'i1'} {condition}, {self.format_operands(*op.operands)}"
        )

    def write_negate(self, op: Operation) -> str:
        (x,) = op.operands
        return (
            f"fneg {self.format_operands(x)}"
            if x.scalar in FLOATS
            else f"sub {self.format_type(x.type)} zeroinitializer, {self.names[x]}"
        )

    def write_compare(self, op: Operation) -> str:
        x, y = op.operands
        return f"{COMPARISONS[op['direction']][_get_kind_index(x.scalar)]} {self.format_operands(x)}, {self.names[y]}"

    def write_convert(self, op: Operation) -> str:
        (x,), result = op.operands, op.result
        if POINTER in (x.type, result.type):
            opcode = "ptrtoint" if x.type is POINTER else "inttoptr"
        elif (x.scalar in FLOATS) != (result.scalar in FLOATS):
            opcode = ("", "sitofp", "uitofp")[_get_kind_index(x.scalar)] or ("", "fptosi", "fptoui")[
                _get_kind_index(result.scalar)
            ]
        else:
            old, new = _get_bit_width(x.scalar, self.index_bits), _get_bit_width(result.scalar, self.index_bits)
            narrow, widen = ("fptrunc", "trunc", "trunc"), ("fpext", "sext", "zext")
            opcode = "bitcast" if old == new else (narrow if new < old else widen)[_get_kind_index(x.scalar)]
        return f"{opcode} {self.format_operands(x)} to {self.format_type(result.type)}"

    def write_splat(self, op: Operation) -> str:
        type = self.format_type(op.result.type)
        first = self.write_temporary(f"insertelement {type} poison, {self.format_operands(*op.operands)}, i32 0")
        return f"shufflevector {type} {first}, {type} poison, <{op.result.lanes} x i32> zeroinitializer"

    def write_shuffle(self, op: Operation) -> str:
        return f"shufflevector {self.format_operands(*op.operands)}, {_format_shuffle_mask(op['lanes'])}"

    def write_stack(self, op: Operation) -> None:
        self.stack.append(f"{self.define_value(op.result)} = alloca [{op['bytes']} x i8], align 64")

    def format_access(self, op: Operation, opcode: str, value_text: str, type: Type) -> str:
        pointer = self.format_operands(op.operands[0])
        size = type.size if isinstance(type, Scalar) and type is not INDEX else self.index_bits // 8
        if ordering := op["ordering"]:
            return f"{opcode} atomic {value_text}, {pointer} {ordering}, align {size}"
        alignment = op.attributes.get("align") or (type.element.size if isinstance(type, Vector) else size)
        return f"{opcode} {value_text}, {pointer}, align {alignment}"

    def write_gather(self, op: Operation) -> str:
        result = op.result
        pointers = self.write_temporary(
            f"getelementptr {self.format_type(result.scalar)}, {self.format_operands(*op.operands)}"
        )
        type, lanes, size = self.format_type(result.type), result.lanes, result.scalar.size
        name = f"llvm.masked.gather.v{lanes}{'f' if result.scalar in FLOATS else 'i'}{8 * size}.v{lanes}p0"
        self.declarations[name] = f"declare {type} @{name}(<{lanes} x ptr>, <{lanes} x i1>, {type})"
        return (
            f"call {type} @{name}(<{lanes} x ptr> align {size} {pointers}, <{lanes} x i1> splat (i1 1), {type} poison)"
        )

    def write_prefetch(self, op: Operation) -> str:
        self.declarations["llvm.prefetch.p0"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        return f"call void @llvm.prefetch.p0({self.format_operands(*op.operands)}, i32 0, i32 2, i32 1)"

    def write_compare_exchange(self, op: Operation) -> str:
        pair = self.write_temporary(f"cmpxchg {self.format_operands(*op.operands)} seq_cst seq_cst")
        return f"extractvalue {{{self.format_type(op.result.type)}, i1}} {pair}, 0"

    def write_call(self, op: Operation) -> str:
        result, name = op.results[0].type if op.results else None, op["callee"]
        if name is None:
            return (
                f"call {self.format_type(result)} {self.names[op.operands[0]]}("
                f"{self.format_operands(*op.operands[1:])})"
            )
        if op["variadic"] is None:
            return self.format_call(name, result, op.operands)
        fixed = ", ".join([*(self.format_type(value.type) for value in op.operands[: op["variadic"]]), "..."])
        self.declarations[name] = f'declare {self.format_type(result)} @"{name}"({fixed})'
        return f'call {self.format_type(result)} ({fixed}) @"{name}"({self.format_operands(*op.operands)})'

    def write_assembly(self, op: Operation) -> None:
        types = [self.format_type(result.type) for result in op.results]
        type = types[0] if len(types) == 1 else f"{{{', '.join(types)}}}" if types else "void"
        call = f'call {type} asm sideeffect "{op["text"]}", "{op["constraints"]}"({self.format_operands(*op.operands)})'
        if not types:
            self.lines.append(call)
            return
        aggregate = self.write_temporary(call)
        for position, result in enumerate(op.results):
            self.names[result] = (
                aggregate if len(types) == 1 else self.write_temporary(f"extractvalue {type} {aggregate}, {position}")
            )

    def write_return(self, op: Operation) -> None:
        self.lines.append(f"ret {self.format_operands(*op.operands) or 'void'}")
        self.start_block(self.create_name())

    def format_phis(self, values: Sequence[Value], *edges: tuple[str, Sequence[str]]) -> str:
        def format_incoming(position: int) -> str:
            return ", ".join(f"[{names[position]}, %{label}]" for label, names in edges)

        return "\n".join(
            f"{self.names[v]} = phi {self.format_type(v.type)} {format_incoming(i)}" for i, v in enumerate(values)
        )

    def write_loop(self, op: Operation) -> None:
        """Both kinds test at the bottom. A counted loop whose bounds are not constants is skipped when empty."""
        is_counted, arguments = op.name == "k.loop", op.body.arguments
        preheader, header, exit_label = self.label, self.create_name(), self.create_name()
        initial = [self.names[value] for value in op.operands]
        edges = []
        if is_counted:
            (start, stop, step), carried = initial[:3], initial[3:]
            initial, index = [start, *carried], self.format_type(INDEX)
            if "%" in start + stop or int(start) >= int(stop):
                entered = self.write_temporary(f"icmp slt {index} {start}, {stop}")
                self.lines.append(f"br i1 {entered}, label %{header}, label %{exit_label}")
                edges.append((preheader, carried))
        if not edges:
            self.lines.append(f"br label %{header}")
        self.start_block(header)
        phi_index = len(self.lines)
        self.lines.append("")
        for argument in arguments:
            self.define_value(argument)
        next_values = [self.names[value] for value in self.write_block(op.body)]
        if is_counted:
            next_values.insert(0, self.write_temporary(f"add nsw {index} {self.names[arguments[0]]}, {step}"))
        condition = (
            self.write_temporary(f"icmp slt {index} {next_values[0]}, {stop}") if is_counted else next_values.pop(0)
        )
        self.lines[phi_index] = self.format_phis(arguments, (preheader, initial), (self.label, next_values))
        self.lines.append(f"br i1 {condition}, label %{header}, label %{exit_label}")
        self.write_merge_block(op, exit_label, [*edges, (self.label, next_values[is_counted:])])

    def write_if(self, op: Operation) -> None:
        labels, exit_label, edges = [self.create_name(), self.create_name()], self.create_name(), []
        weights = RARE_BRANCH_WEIGHTS if op["is_rare"] else ""
        self.lines.append(f"br {self.format_operands(*op.operands)}, label %{labels[0]}, label %{labels[1]}{weights}")
        for label, region in zip(labels, op.regions, strict=True):
            self.start_block(label)
            yielded = [self.names[value] for value in self.write_block(region.block)]
            edges.append((self.label, yielded))
            self.lines.append(f"br label %{exit_label}")
        self.write_merge_block(op, exit_label, edges)

    def write_merge_block(self, op: Operation, label: str, edges: Sequence[tuple[str, Sequence[str]]]) -> None:
        self.start_block(label)
        for result in op.results:
            self.define_value(result)
        self.lines.append(self.format_phis(op.results, *edges))


@functools.cache
def _format_shuffle_mask(lanes: tuple[int, ...]) -> str:
    return f"<{len(lanes)} x i32> <" + ", ".join(f"i32 {'poison' if lane < 0 else lane}" for lane in lanes) + ">"


# Overloaded intrinsics, with the suffix that follows the type in their mangled names.
_OVERLOADED = {
    **{f"llvm.{name}": "" for names in INTRINSICS.values() for name in names},
    **{f"llvm.{name}": "" for name in ("maximum", "minimum", "sadd.sat", "uadd.sat", "ssub.sat", "usub.sat")},
    **{f"llvm.masked.{name}": ".p0" for name in ("load", "store")},
}
_WRITERS: dict[str, Callable[[FunctionWriter, Operation], str | None]] = {
    **dict.fromkeys(INSTRUCTIONS, FunctionWriter.write_binary),
    **dict.fromkeys(INTRINSICS, FunctionWriter.write_elementwise_intrinsic),
    **{
        op_name: method
        for name, method in vars(FunctionWriter).items()
        if (op_name := name.replace("write_", "k.")) in OPS
    },
    "k.while": FunctionWriter.write_loop,
    "k.select": lambda w, op: f"select {w.format_operands(*op.operands)}",
    "k.bitcast": lambda w, op: f"bitcast {w.format_operands(*op.operands)} to {w.format_type(op.result.type)}",
    "k.extract": lambda w, op: f"extractelement {w.format_operands(*op.operands)}, i32 {op['lane']}",
    "k.insert": lambda w, op: f"insertelement {w.format_operands(*op.operands)}, i32 {op['lane']}",
    "k.offset": lambda w, op: f"getelementptr i8, {w.format_operands(*op.operands)}",
    "k.load": lambda w, op: w.format_access(op, "load", w.format_type(op.result.type), op.result.type),
    "k.store": lambda w, op: w.format_access(op, "store", w.format_operands(op.operands[1]), op.operands[1].type),
    "k.atomic": lambda w, op: f"atomicrmw {op['combiner']} {w.format_operands(*op.operands)} seq_cst",
    "k.intrinsic": lambda w, op: w.format_call(op["name"], op.result.type, op.operands),
}
