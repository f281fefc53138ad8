"""Tunes the kernels that are written for `@triton.autotune`. Importing this imports neither Triton nor torch."""

from disttune.integrations.triton.switch import install, uninstall

__all__ = ["install", "uninstall"]
