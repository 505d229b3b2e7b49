"""Hoists the computation of values and shapes, because a buffer is allocated before its first element is computed."""

from collections.abc import Collection

from tensorkiln.ir import Block, Operation, Value, insert_op
from tensorkiln.transforms.tf import loops, regions
from tensorkiln.transforms.tf.building import build_tf, constant
from tensorkiln.transforms.tf.regions import LOOP


class NotHoistableError(Exception):
    """The value cannot be computed at the insertion point."""


def sink_op(op: Operation) -> None:
    """Moves the pure `op` down to the first op that is or encloses a user, where more values are available."""
    users = {ancestor for user in op.result.users for ancestor in (user, *user.get_ancestors())}
    later = op.next
    while later is not None and later not in users:
        later = later.next
    if later is not None and op.block is not None:
        op.block.insert(op, later)


class Hoister:
    """Clones ops to the insertion point, just before `point`, unless they depend on a value in `excluded`."""

    def __init__(self, body: Block, point: Operation, excluded: Collection[Value]) -> None:
        self._point = point
        self._excluded = excluded
        self._available: set[Value] = set()
        for op in (point, *point.get_ancestors()):
            self._available.update(op.block.arguments if op.block else ())
            while op.previous is not None:
                self._available.update((op := op.previous).results)
        self._initial_values: dict[Value, Value] = {}  # maps every alias of a loop variable to its initial value
        for loop in body.walk():
            for index, initial in enumerate(loop.operands if loop.name == LOOP else ()):
                self._initial_values.update(
                    {value: initial for value in regions.get_tied_values(loop, index) if value is not initial}
                )

    def hoist_value(self, value: Value) -> Value:
        return self._clone_value(value, {}, {})

    def hoist_for_shape(self, value: Value) -> Value:
        """Returns a value with the shape of `value` in the first iteration. Loop variable shapes are invariant."""
        return self._clone_value(value, self._initial_values, {})

    def bound_execution_count(self, op: Operation) -> Value:
        """Returns an upper bound on the executions of `op` per execution of the insertion point."""
        count = constant(1, "int32")
        shared = set(self._point.get_ancestors())
        for loop in op.get_ancestors():
            if loop.name == LOOP and loop not in shared:
                if not (limits := loops.find_limits(loop)[0]):
                    raise NotHoistableError
                count = build_tf("Mul", count, loops.build_trip_count(loop, limits, self.hoist_value))
        return count

    def bound_index(self, op: Operation, index: Value) -> Value | None:
        """Returns an exclusive upper bound on `index` if it is a bounded induction variable of a loop around `op`."""
        for loop in op.get_ancestors():
            for limit in loops.find_limits(loop)[0] if loop.name == LOOP else ():
                if index is regions.get_blocks(loop)[1].arguments[limit.position]:
                    return limit.build_exclusive_end(self.hoist_value)
        return None

    def _clone_value(self, value: Value, substitutions: dict[Value, Value], copies: dict[Value, Value]) -> Value:
        if value in self._excluded:
            raise NotHoistableError
        if value in self._available:
            return value
        if value not in copies:
            if value in substitutions:
                copies[value] = self._clone_value(substitutions[value], substitutions, copies)
            elif (op := value.op) is None or (op.has_effect and not substitutions) or op.name == LOOP:
                raise NotHoistableError
            elif op.regions and substitutions:
                yielded = op.body.terminator.operands[op.results.index(value)]
                copies[value] = self._clone_value(yielded, substitutions, copies)
            elif op.regions:
                raise NotHoistableError
            else:
                for operand in op.operands:
                    copies[operand] = self._clone_value(operand, substitutions, copies)
                insert_op(op.clone(copies))
        return copies[value]
