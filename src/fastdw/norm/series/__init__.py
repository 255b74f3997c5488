"""Convolutions and training-mode BatchNorms in turn, run so that they share passes over memory.

A convolution takes the statistics of the BatchNorm after it, and applies the one before it as it
loads. A *link* is one convolution, with as much of that as its backend has.
"""

from fastdw.norm.series.steps import Convolution, Normalisation, run_series

__all__ = ["Convolution", "Normalisation", "run_series"]
