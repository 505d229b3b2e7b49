"""Z3 proofs of the kernel-level integer rewrites: instruction selection, builder simplifications and guards."""

import itertools

import pytest
import z3
from support.symbolic import BINARY, Interpreter

from tensorkiln.backends.cpu import targets
from tensorkiln.backends.cpu.targets import selection
from tensorkiln.codegen import elementwise
from tensorkiln.dialects.kernel import POINTER, k
from tensorkiln.ir import Operation, Value, create_op, insert_before
from tensorkiln.ir.types import F32, I8, I16, I32, I64, U8, U16, U32, Tensor, vector
from tensorkiln.rewrite import RuleSet
from tensorkiln.rewrite.compiler import NUMBER, walk_nodes

INTEGERS = (I8, U8, I16, U16, I32, U32, I64)
FLOAT_OPS = {"k.fma", "k.floor", "k.ceil", "k.round_even", "k.sqrt"}
PARTIAL = [(vector(lanes, element), count) for lanes, element in ((8, I32), (16, U8)) for count in (1, 3, 4, 7)]

# The operand types, result types and attributes to try for ops whose operands are not all of one type.
OP_SIGNATURES = {
    "k.dot": [
        ([vector(lanes, I32), *(vector(lanes * 4 // y.size, element) for element in (x, y))], None, {})
        for lanes in (1, 4, 8, 16)
        for x, y in ((I16, I16), (I8, I8), (U8, I8))
    ],
    "k.multiply_high": [([vector(lanes, x) for x in (I32, I32)], None, {}) for lanes in (1, 4, 8, 16)],
    "k.saturate": [([vector(lanes, I32)], [vector(lanes, byte)], {}) for lanes in (8, 32, 64) for byte in (I8, U8)],
    "k.lookup": [([POINTER, vector(lanes, U8)], None, {}) for lanes in (1, 8, 64)],
    "k.load": [([POINTER], [type], {"count": count}) for type, count in PARTIAL],
    "k.store": [([POINTER, type], [], {"count": count}) for type, count in PARTIAL],
}


def generate_instances(pattern):
    """Yields functions whose last op may match `pattern`."""
    for operands, results, attributes in OP_SIGNATURES.get(pattern.op, ()):
        with k.function(None, "instance", operands) as function:
            create_op(pattern.op, function.body.arguments, results, attributes)
        yield function
    is_float = any(node.op in FLOAT_OPS for node in walk_nodes(pattern))
    for element in () if pattern.op in OP_SIGNATURES else (F32,) if is_float else (F32, *INTEGERS):
        names = sorted({term for node in walk_nodes(pattern) for term in node.operands if isinstance(term, str)})
        with k.function(None, "instance", [vector(4, element)] * len(names)) as function:
            build_term(pattern, dict(zip(names, function.body.arguments, strict=True)))
        yield function


def build_term(term, values):
    if isinstance(term, str):
        return k.constant(float(term), values[term].type) if NUMBER.match(term) else values[term]
    return create_op(term.op, [build_term(operand, values) for operand in term.operands]).result


PROVED = {}  # keyed by Z3 term ID, which equal terms share while one of them is alive


def is_provable(condition, lane=0):
    """Renames the bytes of `lane` to lane-independent names, so that all lanes of a table lookup share one proof."""
    substitutions = [(z3.BitVec(f"x{index}_{lane}", 8), z3.BitVec(f"x{index}", 8)) for index in range(2)]
    failure = z3.simplify(z3.substitute(z3.Not(condition), *substitutions), sort_sums=True)
    if not z3.is_false(failure) and failure.get_id() not in PROVED:
        solver = z3.SolverFor("QF_UFBV")
        solver.add(failure)
        if solver.check() != z3.unsat:
            return False
        PROVED[failure.get_id()] = failure
    return True


def is_equivalent(function, op, replacement, big_endian):
    """Returns whether `replacement` has the lanes and stores of `op`, without extra loads or undefined behavior."""
    old, new = (Interpreter(big_endian).bind(function.body.arguments) for _ in range(2))
    expected, actual = old.run(op), new[replacement] if isinstance(replacement, Value) else []
    for effect in function.body:
        if effect is not op and effect.has_effect:
            new.run(effect)
    pairs = [
        *zip(expected, actual, strict=True),
        *((byte, new.written.get(address)) for address, byte in old.written.items()),
    ]
    return (
        old.written.keys() == new.written.keys()
        and is_provable(new.reads_within(old))
        and is_provable(z3.Implies(z3.Or(new.undefined), z3.Or(old.undefined)))
        and all(is_provable(z3.Or(left == right, *old.undefined), lane) for lane, (left, right) in enumerate(pairs))
    )


def verify_rules(rules, big_endian, seen):
    """Yields (rule text, is_correct) for each rule application. Float rules are not verified."""
    for text, (_, rule) in zip(rules.texts, rules._rules, strict=True):
        for function in generate_instances(text.pattern):
            op = function.body.last
            with insert_before(op):
                replacement = rule(op)
            case = (
                text,
                big_endian,
                *(f"{body_op.name} {body_op.attributes} {body_op.operands}" for body_op in function.body),
            )
            if replacement is not None and case not in seen:
                seen.add(case)
                is_float = function.body.arguments[-1].element is F32
                yield text, is_float or is_equivalent(function, op, replacement, big_endian)


def test_instruction_selection():
    distinct_targets = {
        (family, description.features): targets.get_target(name, cpu)
        for name, (_, family) in targets.TARGETS.items()
        for cpu, description in family.cpus.items()
    }
    unfired, fired, seen = set(), set(), set()
    for target in distinct_targets.values():
        rules = selection.load_selection_rules(target)
        unfired.update(rules.texts)
        for text, is_correct in verify_rules(rules, target.family.big_endian, seen):
            assert is_correct, f"{text.file}:{text.line} is wrong on {target.cpu}"
            fired.add(text)
    assert not [f"{text.file}:{text.line} never fires" for text in unfired - fired]


@pytest.mark.parametrize(
    ("rule", "is_correct"),
    [
        ("(multiply x 2) && x.scalar.is_integer => (add x x)", True),
        ("(divide x 2) && x.scalar.is_integer => (shift_right x 1)", False),
        ("(shift_right (shift_left x 7) 7) && x.scalar.is_integer => x", False),
        (
            '(dot t x y) && t.lanes == 4 && x.scalar.size == 1 => (intrinsic {name="llvm.aarch64.neon.sdot"} t x y)',
            False,
        ),
        ("(load:v {count} p) => k.load(p, v.type)", False),
        ("(store {count} p v) => store_lanes(p, v, count + 1)", False),
    ],
)
def test_injected_rule(rule, is_correct):
    rules = RuleSet().parse(f"dialect k\n{rule}", "injected.rules", vars(selection))
    outcomes = [verdict for _, verdict in verify_rules(rules, False, set())]
    assert outcomes
    assert all(outcomes) == is_correct


@pytest.mark.parametrize("element", [I8, U8, I32, I64])
def test_the_builders_simplifications(element):
    numbers = (0, 1, -1, 2, 100, element.limits[0])
    for name in (name for name in BINARY if name.islower()):
        with k.function(None, "instance", [element]) as function:
            operands = [function.body.arguments[0], *(k.constant(number, element) for number in numbers)]
            for pair in itertools.product(operands, repeat=2):
                simplified = k.apply_op(name, *pair)
                if not simplified.get_defining_op(f"k.{name}"):
                    unsimplified = Operation(f"k.{name}", pair, [element])
                    assert is_equivalent(function, unsimplified, simplified, False), (name, pair)


# From the StableHLO specification. Z3's oversized shifts also shift out all bits.
GUARDED = {
    "divide": lambda x, y, unsigned: z3.If(y == 0, -1, BINARY["divide"][unsigned](x, y)),
    "remainder": lambda x, y, unsigned: z3.If(y == 0, x, BINARY["remainder"][unsigned](x, y)),
    "shift_left": lambda x, y, unsigned: x << y,
    "shift_right_arithmetic": lambda x, y, unsigned: x >> y,
    "shift_right_logical": lambda x, y, unsigned: z3.LShR(x, y),
}


@pytest.mark.parametrize("element", [I8, U8])
@pytest.mark.parametrize("name", GUARDED)
def test_guards_prevent_undefined_behavior(name, element):
    tensors = [Value(Tensor((), element)) for _ in range(2)]
    with k.function(None, "instance", [element, element]) as function:
        x, y = function.body.arguments
        result = elementwise.emit_op(None, Operation(f"stablehlo.{name}", tensors, [tensors[0].type]), [x, y])
    interpreter = Interpreter().bind([x, y])
    assert is_provable(interpreter[result][0] == GUARDED[name](*interpreter[x], *interpreter[y], element.kind == "u"))
    assert is_provable(z3.Not(z3.Or(interpreter.undefined)))
