"""What a backend hands back for three depthwise branches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdw.norm.problem import TABLE_ROWS, Norm, Settings
from fastdw.problem import Problem

BRANCHES = 3
TABLES = BRANCHES * TABLE_ROWS
Tensors = Sequence[Any]


def all_taps(high: int, wide: int) -> int:
    return high * wide + high + wide


class BranchPlan(ABC):
    """`problem` is the square branch's convolution, with a multiplier of one. Tensors are dense in
    its layout. The filter, the bias and their gradients have the input's dtype.
    """

    def __init__(self, problem: Problem, parameter_dtype: torch.dtype, settings: Settings) -> None:
        self.problem = problem
        layout = torch.channels_last if problem.channels_last else torch.contiguous_format
        self.norm = Norm(
            *(problem.device, problem.dtype, parameter_dtype, problem.output_shape),
            *(layout, False, settings),
        )
        self.taps = all_taps(problem.height.taps, problem.width.taps)
        self._filter_shape = problem.parameter_shapes[0]

    @abstractmethod
    def forward(self, input: Tensor, parameters: Tensors, running: Tensors) -> Tensors:
        """The filter, the bias and `saved`."""

    @abstractmethod
    def backward(
        self, input: Tensor, saved: Tensor, grads: Tensors, needs_input: bool
    ) -> tuple[Tensor | None, Tensor]:
        """The gradient of the input, and those of the nine parameters end to end.

        `grads` are those of the filter and the bias, and one to add to the input's or None.
        """

    def new_results(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        channels = self.problem.channels
        saved = input.new_empty((TABLES + self.taps, channels), dtype=torch.float32)
        return input.new_empty(self._filter_shape), input.new_empty(channels), saved

    def new_gradients(self, input: Tensor, needs_input: bool) -> tuple[Tensor | None, Tensor]:
        size = (self.taps + 2 * BRANCHES) * self.problem.channels
        flat = input.new_empty(size, dtype=self.norm.parameter_dtype)
        return torch.empty_like(input) if needs_input else None, flat
