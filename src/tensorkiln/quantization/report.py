"""A human-readable report of quantization error."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.ir import Operation

MAX_LAYERS = 5
MAX_NAME_LENGTH = 80


class OpLocation(NamedTuple):
    op: str
    name: str

    @staticmethod
    def from_op(op: Operation) -> OpLocation:
        return OpLocation(op.name.removeprefix("tfl."), str((op.location.parts or (op.location,))[0]))

    def __str__(self) -> str:
        return f"{self.op} {self.name[-MAX_NAME_LENGTH:]!a}"


@dataclass(frozen=True)
class Report:
    """Errors are RMS values, relative to the RMS of the float values."""

    outputs: dict[str, float]  # empty if the file was not checked
    layers: list[tuple[OpLocation, float]]  # the error that each layer adds, descending
    kept: list[OpLocation]  # left unquantized to satisfy `max_error`
    floats: list[OpLocation]  # no integer kernel or no range available

    def __str__(self) -> str:
        lines = [f"error of {name!a}: {error:.2%}" for name, error in self.outputs.items()]
        if self.layers:
            lines += [
                "worst layers:",
                *(f"  {error:7.2%}  {location}" for location, error in self.layers[:MAX_LAYERS]),
            ]
        for title, locations in (
            ("kept as float to meet the limit", self.kept),
            ("not computed in integers", self.floats),
        ):
            first_locations = {location.op: location for location in reversed(locations)}
            counts = Counter(location.op for location in locations).items()
            lines += [f"{title}:"] * bool(locations)
            lines += [
                f"  {first_locations[op]}" + (f" and {count - 1} more" if count > 1 else "") for op, count in counts
            ]
        return "\n".join(lines)
