"""Tunes the ops that are written for FlashInfer's `AutoTuner`. Importing this imports neither FlashInfer nor torch."""

from disttune.integrations.flashinfer.switch import install, uninstall

__all__ = ["install", "uninstall"]
