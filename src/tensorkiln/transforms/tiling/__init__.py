"""Rebuilding ops to compute one tile of their results. The callers choose the ops and the tile sizes."""
