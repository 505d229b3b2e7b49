"""Profiles and reports of a model and of its generated code."""
