"""The repository's directories, and the sibling directory of shared models."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
REPOSITORY = TESTS.parent
SHARED = REPOSITORY.parent / "shared"
