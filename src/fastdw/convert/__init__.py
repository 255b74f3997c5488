"""Converts whole models."""

from fastdw.convert.accelerating import accelerate
from fastdw.convert.explaining import explain
from fastdw.convert.folding import fold

__all__ = ["accelerate", "explain", "fold"]
