"""Source locations of ops."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A layer's or node's name, a position in a text file, or several locations whose ops were fused."""

    name: str = ""
    file: str = ""
    line: int = 0
    column: int = 0
    parts: tuple[Location, ...] = ()

    def __str__(self) -> str:
        if self.parts:
            return " + ".join(map(str, self.parts))
        return self.name or (f"{self.file}:{self.line}:{self.column}" if self.line else "unknown location")


UNKNOWN = Location()


def fuse_locations(locations: Iterable[Location]) -> Location:
    leaves = (leaf for location in locations for leaf in location.parts or (location,))
    distinct = tuple(dict.fromkeys(leaf for leaf in leaves if leaf != UNKNOWN))
    return distinct[0] if len(distinct) == 1 else Location(parts=distinct)
