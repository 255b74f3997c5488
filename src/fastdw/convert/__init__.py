"""Converts whole models."""

from fastdw.convert.accelerating import accelerate
from fastdw.convert.explaining import explain
from fastdw.convert.folding import fold
from fastdw.convert.overparameterizing import overparameterize

__all__ = ["accelerate", "explain", "fold", "overparameterize"]
