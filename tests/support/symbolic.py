"""The semantics of the kernel dialect's integer ops, as Z3 terms. Intrinsics follow their instruction set manuals."""

import functools
import operator
import re

import numpy as np
import z3

from tensorkiln.dialects.kernel import POINTER

# For signed and for unsigned operands.
BINARY = {
    "add": (operator.add,) * 2, "subtract": (operator.sub,) * 2, "multiply": (operator.mul,) * 2,
    "and": (operator.and_,) * 2, "or": (operator.or_,) * 2, "xor": (operator.xor,) * 2,
    "divide": (operator.truediv, z3.UDiv), "remainder": (z3.SRem, z3.URem),
    "shift_left": (operator.lshift,) * 2, "shift_right": (operator.rshift, z3.LShR),
    "maximum": (lambda x, y: z3.If(x > y, x, y), lambda x, y: z3.If(z3.UGT(x, y), x, y)),
    "minimum": (lambda x, y: z3.If(x < y, x, y), lambda x, y: z3.If(z3.ULT(x, y), x, y)),
    "EQ": (operator.eq,) * 2, "NE": (operator.ne,) * 2,
    "LT": (operator.lt, z3.ULT), "LE": (operator.le, z3.ULE), "GT": (operator.gt, z3.UGT), "GE": (operator.ge, z3.UGE),
}  # fmt: skip


def resize_bits(x, bits, signed):
    if bits <= x.size():
        return z3.Extract(bits - 1, 0, x)
    return (z3.SignExt if signed else z3.ZeroExt)(bits - x.size(), x)


def concatenate_bits(parts):
    """`parts[0]` is the least significant."""
    return z3.Concat(*parts[::-1]) if len(parts) > 1 else parts[0]


def split_bits(x, bits):
    return [z3.Extract(low + bits - 1, low, x) for low in range(0, x.size(), bits)]


def dot(accumulators, xs, ys, signs):
    group = len(xs) // len(accumulators)
    products = [resize_bits(x, 32, signs[0]) * resize_bits(y, 32, signs[1]) for x, y in zip(xs, ys, strict=True)]
    return [
        sum(products[group * lane : group * (lane + 1)], accumulator) for lane, accumulator in enumerate(accumulators)
    ]


class Interpreter:
    """A value is a list of lanes. With a single base address, a pointer is an offset. Stores are only recorded."""

    def __init__(self, big_endian=False):
        self.order = -1 if big_endian else 1
        self.values, self.undefined, self.read, self.written = {}, [], [], {}
        self.memory = z3.Function("memory", z3.BitVecSort(64), z3.BitVecSort(8))
        self.selectors = {}

    def reads_within(self, other):
        """Returns the condition that no load address exceeds the highest constant address that `other` loads."""
        max_address = max((address.as_long() for address in other.read if z3.is_bv_value(address)), default=None)
        return z3.And([max_address is not None and z3.ULE(address, max_address) for address in self.read])

    def __getitem__(self, value):
        if value not in self.values:
            self.values[value] = self.run(value.op)
        return self.values[value]

    def bind(self, arguments):
        for index, x in enumerate(arguments):
            names = [f"x{index}_{lane}" for lane in range(x.lanes)]
            self.values[x] = [z3.BitVecVal(0, 64)] if x.type is POINTER else z3.BitVecs(names, x.scalar.bits)
        return self

    def run(self, op):
        name, operands = op.name.removeprefix("k."), [self[operand] for operand in op.operands]
        if name in BINARY or name == "compare":
            function = BINARY[op.attributes.get("direction", name)][op.operands[0].scalar.kind != "i"]
            self.record_undefined(name, op.operands[0].scalar, *operands)
            lanes = list(map(function, *operands))
            return (
                [z3.If(lane, z3.BitVecVal(1, 1), z3.BitVecVal(0, 1)) for lane in lanes] if name == "compare" else lanes
            )
        if name in ("intrinsic", "call"):
            callee = op.attributes.get("name") or op["callee"]
            methods = [method for pattern, method in INTRINSICS.items() if re.search(pattern, callee)]
            assert methods, f"{callee} needs a row in INTRINSICS"
            return methods[0](self, *operands)
        return getattr(self, name)(op, *operands)

    def record_undefined(self, name, element, xs, ys):
        for x, y in zip(xs, ys, strict=True):
            if name.startswith("shift"):
                self.undefined.append(z3.UGE(y, element.bits))
            elif name in ("divide", "remainder"):
                self.undefined += [y == 0, z3.And(element.kind == "i", y == -1, x == element.limits[0])]

    def constant(self, op):
        numbers = np.broadcast_to(op["value"], op.result.lanes).tolist()
        return [z3.BitVecVal(int(number), op.result.scalar.bits) for number in numbers]

    def negate(self, op, xs):
        return [-x for x in xs]

    def abs(self, op, xs):
        return [z3.If(x < 0, -x, x) for x in xs]

    def select(self, op, conditions, xs, ys):
        conditions = conditions * (len(xs) // len(conditions))
        return [z3.If(condition == 1, x, y) for condition, x, y in zip(conditions, xs, ys, strict=True)]

    def convert(self, op, xs):
        return [resize_bits(x, op.result.scalar.bits, op.operands[0].scalar.kind == "i") for x in xs]

    def bitcast(self, op, xs):
        return [z3.simplify(x) for x in split_bits(concatenate_bits(xs[:: self.order]), op.result.scalar.bits)][
            :: self.order
        ]

    def splat(self, op, xs):
        return xs * op.result.lanes

    def shuffle(self, op, xs, ys):
        return [(xs + ys)[lane] if lane >= 0 else z3.FreshConst(xs[0].sort()) for lane in op["lanes"]]

    def extract(self, op, xs):
        return [xs[op["lane"]]]

    def insert(self, op, xs, x):
        return [*xs[: op["lane"]], *x, *xs[op["lane"] + 1 :]]

    def dot(self, op, accumulators, xs, ys):
        return dot(accumulators, xs, ys, [operand.scalar.kind == "i" for operand in op.operands[1:]])

    def multiply_high(self, op, *operands):
        products = [z3.SignExt(32, x) * z3.SignExt(32, y) for x, y in zip(*operands, strict=True)]
        return [z3.Extract(63, 32, product) for product in products]

    def saturate(self, op, xs):
        return [saturate_bits(x, op.result.scalar.kind == "i", 8) for x in xs]

    # Memory.

    def offset(self, op, pointer, distance):
        return [z3.simplify(pointer[0] + distance[0])]

    def load_element(self, address, size):
        addresses = [z3.simplify(address + byte) for byte in range(size)]
        self.read += addresses
        return concatenate_bits([self.memory(byte) for byte in addresses][:: self.order])

    def masked_load(self, pointer, mask, passthrough):
        size, lanes = passthrough[0].size() // 8, list(passthrough)
        for lane in np.flatnonzero([int(str(is_enabled)) for is_enabled in mask]).tolist():
            lanes[lane] = self.load_element(pointer[0] + lane * size, size)
        return lanes

    def masked_store(self, xs, pointer, mask):
        for lane in np.flatnonzero([int(str(is_enabled)) for is_enabled in mask]).tolist():
            octets = split_bits(xs[lane], 8)[:: self.order]
            self.written.update(enumerate(octets, pointer[0].as_long() + lane * len(octets)))
        return []

    def load(self, op, pointer):
        lanes = op.result.lanes
        return self.masked_load(pointer, [1] * (op["count"] or lanes), [z3.BitVecVal(0, op.result.scalar.bits)] * lanes)

    def store(self, op, pointer, xs):
        return self.masked_store(xs, pointer, [1] * (op["count"] or len(xs)))

    def gather(self, op, pointer, indices):
        size = op.result.scalar.size
        return [self.load_element(pointer[0] + resize_bits(index, 64, True) * size, size) for index in indices]

    def lookup(self, op, pointer, indices):
        self.read.append(z3.BitVecVal(255, 64))
        return [self.load_element(pointer[0] + resize_bits(index, 64, False), 1) for index in indices]

    def select_byte(self, table, index):
        """Returns the byte of `table`, whose length is a power of two, that the low bits of `index` select."""
        key, byte = tuple(entry.get_id() for entry in table), z3.BitVec("index", 8)
        if key not in self.selectors:
            low_bits = byte & len(table) - 1
            self.selectors[key] = (
                table,
                functools.reduce(
                    lambda fallback, table_index: z3.If(low_bits == table_index, table[table_index], fallback),
                    range(1, len(table)),
                    table[0],
                ),
            )
        return z3.substitute(self.selectors[key][1], (byte, index))


def saturate_bits(x, signed, bits):
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    return z3.Extract(bits - 1, 0, z3.If(x < low, low, z3.If(x > high, high, x)))


def pack_saturated(signed, interpreter, xs, ys):
    lanes_per_block = 128 // xs[0].size()
    blocks = (
        operand[start : start + lanes_per_block] for start in range(0, len(xs), lanes_per_block) for operand in (xs, ys)
    )
    return [saturate_bits(x, signed, x.size() // 2) for block in blocks for x in block]


INTRINSICS = {
    r"packss": functools.partial(pack_saturated, True),
    r"packus": functools.partial(pack_saturated, False),
    r"vpdpbusd\.": lambda interpreter, accumulators, xs, ys: dot(accumulators, xs, ys, (False, True)),
    r"vpdpwssd\.|neon\.sdot": lambda interpreter, accumulators, xs, ys: dot(accumulators, xs, ys, (True, True)),
    r"pmadd\.wd|pmaddw\.d": lambda interpreter, xs, ys: dot([0] * (len(xs) // 2), xs, ys, (True, True)),
    r"pmul\.?dq": lambda interpreter, xs, ys: [
        z3.SignExt(32, x) * z3.SignExt(32, y) for x, y in zip(xs, ys, strict=True)
    ][::2],
    r"neon\.addp": lambda interpreter, xs, ys: list(map(operator.add, (xs + ys)[::2], (xs + ys)[1::2])),
    r"pshuf\.b": lambda interpreter, table, indices: [
        z3.If(index < 0, 0, interpreter.select_byte(table[lane // 16 * 16 :][:16], index))
        for lane, index in enumerate(indices)
    ],
    r"vpermi2var\.qi": lambda interpreter, low, indices, high: [
        interpreter.select_byte(low + high, index) for index in indices
    ],
    r"neon\.tbx4": lambda interpreter, passthrough, a, b, c, d, indices: [
        z3.If(z3.ULT(index, 64), interpreter.select_byte(a + b + c + d, index), other)
        for index, other in zip(indices, passthrough, strict=True)
    ],
    r"masked\.load": Interpreter.masked_load,
    r"masked\.store": Interpreter.masked_store,
}
