"""The dispatch dialect: a program as kernel launches on buffers, between StableHLO and the kernel dialect.

A buffer is untyped memory. A view assigns it an element type and a layout, and has no shape: it lists a tensor's
elements in row-major order. A dispatch reads and writes views, and becomes one kernel launch.
"""

import math
from collections.abc import Sequence

from tensorkiln.errors import RequirementError
from tensorkiln.ir import REQUIRED, Operation, Trait, Value, make_declarer
from tensorkiln.ir.types import Opaque, Scalar, Type

BUFFER = Opaque("!dispatch.buffer")
_VIEW = "!dispatch.view"
DISPATCHES = frozenset(("dispatch.run", "dispatch.copy", "dispatch.fill", "dispatch.reserve", "dispatch.tiles"))


def get_view_type(element: Scalar) -> Type:
    return Opaque(_VIEW, (element,))


def get_view_element(view: Value) -> Scalar:
    match view.type:
        case Opaque(name, (Scalar() as element,)) if name == _VIEW and view.get_defining_op("dispatch.view"):
            return element
    raise RequirementError(f"expected the result of a dispatch.view, got {view}")


def get_buffer_size(buffer: Operation) -> int:
    return int(buffer["value"].nbytes if buffer.name == "dispatch.constant" else buffer["bytes"])


def split_operands(op: Operation) -> tuple[Sequence[Value], Sequence[Value]]:
    """Returns the views that `op` reads and the views that it writes."""
    match op.name:
        case "dispatch.run":
            input_count = len(op.body.arguments)
        case "dispatch.tiles" | "dispatch.reserve":
            input_count = len(op.operands) - 1
        case _:
            input_count = 1
    return op.operands[:input_count], op.operands[input_count:]


def _describe_view(view: Value) -> tuple[int, Scalar]:
    element = get_view_element(view)
    assert view.op
    return math.prod(axis[0] for axis in view.op["axes"]), element


def _verify_view(op: Operation) -> Type:
    buffer, *starts = op.operands
    if buffer.op is None or buffer.type != BUFFER:
        raise RequirementError(f"expected a buffer as the first operand, got {buffer}")
    if [_describe_view(start)[0] for start in starts] != [1] * len(op["starts"]):
        raise RequirementError(f"expected one scalar view for each of the {len(op['starts'])} starts")
    size, element = _describe_view(op.result)
    displacements = [table[0] if table else (0, (extent - 1) * stride) for extent, stride, *table in op["axes"]]
    displacements += [(0, limit * stride) for limit, stride in op["starts"]]
    first, last = (op["offset"] + sum(map(extreme, displacements)) for extreme in (min, max))
    if size and (first < 0 or (last + 1) * element.size > get_buffer_size(buffer.op)):
        raise RequirementError(f"elements {first} to {last} exceed a buffer of {get_buffer_size(buffer.op)} bytes")
    return op.result.type


def _verify_run(op: Operation) -> Sequence[Type]:
    expected = [(value.size, value.scalar) for value in (*op.body.arguments, *op.body.terminator.operands)]
    if (actual := list(map(_describe_view, op.operands))) != expected:
        raise RequirementError(f"expected views with the sizes and element types {expected}, got {actual}")
    return ()


def _verify_copy(op: Operation) -> Sequence[Type]:
    source, destination = map(_describe_view, op.operands)
    if source != destination:
        raise RequirementError(f"the source {source} and destination {destination} differ in size or element type")
    return ()


def _verify_views(op: Operation) -> Sequence[Type]:
    for operand in op.operands:
        get_view_element(operand)
    return ()


def _infer_buffer(op: Operation) -> Type:
    return BUFFER


op = make_declarer("dispatch")
EFFECT, ISOLATED, TERMINATOR = Trait.EFFECT, Trait.ISOLATED, Trait.TERMINATOR

# fmt: off
# An entry point. It declares its buffers first. `arena_bytes` is set by arena assignment.
op("entry", "", None, EFFECT | ISOLATED, regions=1, sym_name=REQUIRED, input_count=REQUIRED, arena_bytes=None)

# A temporary. If it is `overread`, a kernel loads a few bytes past its end, so it cannot become the caller's memory.
# Arena assignment sets `offset`, and `lifetime`, the indices of the first and last step that access it.
op("alloc", "", _infer_buffer, EFFECT, bytes=REQUIRED, overread=False, offset=None, lifetime=None)
op("input output", "", _infer_buffer, bytes=REQUIRED, index=REQUIRED)
op("state", "", _infer_buffer, bytes=REQUIRED, name=REQUIRED)
op("constant", "", _infer_buffer, value=REQUIRED)
op("tile_index", "", _infer_buffer, bytes=REQUIRED, axis=REQUIRED, offset=None)  # an i32, within `dispatch.tiles`

# An axis is [extent, stride] or [extent, 0, offsets], in elements. Each of `starts` is [limit, stride]: its operand
# holds an index, which is clamped to 0..limit and moves the view by index * stride elements.
op("view", "buffer starts*", _verify_view, offset=0, axes=(), starts=())

# Dispatches. The backend's cost model completes `schedule`; entries that are present override it.
# The region of `run` holds elementwise ops and at most one other, the root. `generator` names the kernel generator.
op("run", "inputs* outputs*", _verify_run, EFFECT | ISOLATED, regions=1, generator=REQUIRED, schedule=None)
op("yield", "values*", None, TERMINATOR)
op("copy", "source destination", _verify_copy, EFFECT, schedule=None)
op("fill", "value destinations*", _verify_views, EFFECT, schedule=None)
op("reserve", "destination", _verify_views, EFFECT, schedule=None)  # writes nothing, but starts the buffer's lifetime
# Runs the dispatches of its region once per tile of a grid. The region's temporaries are private to a thread.
op("tiles", "inputs* output", _verify_views, EFFECT, regions=1, counts=REQUIRED, scratch_bytes=None, schedule=None)

op("while", "", None, EFFECT, regions=2)                        # the first region ends with `condition`
op("condition", "condition", _verify_views, TERMINATOR)
op("switch", "selector", _verify_views, EFFECT, regions=None)   # an out-of-range selector runs the last region
op("check", "condition", _verify_views, EFFECT, message=REQUIRED)
# fmt: on
