"""Dispatch formation: which ops share a kernel, and the layout of each value in memory."""
