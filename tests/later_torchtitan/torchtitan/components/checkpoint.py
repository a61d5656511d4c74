"""Exposes the checkpoint manager under its old module name, as some torchtitan versions do."""

from .checkpointer.dcp import CheckpointManager

__all__ = ["CheckpointManager"]
