"""Fronts for code that people already have. Importing this package imports neither torch nor Triton."""
