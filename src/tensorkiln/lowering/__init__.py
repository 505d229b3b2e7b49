"""Passes from one dialect to the next. Each package is named for its conversion."""
