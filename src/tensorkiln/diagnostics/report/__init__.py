"""One self-contained HTML page about a compilation."""

from tensorkiln.diagnostics.report.page import render_page
from tensorkiln.diagnostics.report.stages import Stages

__all__ = ["Stages", "render_page"]
