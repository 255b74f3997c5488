"""BatchNorm on the `cpu` backend: one native call each way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdw.activations import CODES
from fastdw.backends import cpu
from fastdw.backends.cuda.runtime import Runner
from fastdw.backends.plan import Gradients
from fastdw.norm.plan import NormPlan, require_support
from fastdw.norm.problem import TABLE_ROWS, Norm, Operands

PULL_ROWS = TABLE_ROWS + 2  # As in csrc/cpu/norm_kernels.h.


def dtype_code(dtype: Any) -> int:
    return cpu._DTYPES.index(dtype)


def statistics(norm: Norm) -> Any:
    """The native steps that run once for each channel."""
    require_support(norm, "cpu")
    _, momentum, eps, _ = norm.settings
    return cpu.native_module().CpuStatistics(
        *(cpu.instruction_set(), dtype_code(norm.parameter_dtype), norm.channels, norm.population),
        *(-1 if momentum is None else momentum, eps),
    )


def load_fold(norm: Norm, weight_dtype: torch.dtype) -> Runner:
    fold, codes = statistics(norm).fold, (dtype_code(weight_dtype), dtype_code(norm.dtype))
    return lambda reads, writes: fold(*codes, *reads, *writes)


class CpuNorm(NormPlan):
    def __init__(self, norm: Norm) -> None:
        super().__init__(norm)
        training, _, _, activation = norm.settings
        shared = statistics(norm)
        operator = cpu.native_module().CpuNorm(
            shared, dtype_code(norm.dtype), norm.plane, bool(training), CODES[activation]
        )
        self._forward, self._backward = operator.forward, operator.backward
        self._new_pull = self.allocator.blank((PULL_ROWS, norm.channels), torch.float32)

    def forward(self, operands: Operands, keeps: bool) -> tuple[Tensor, Tensor | None]:
        output, table = self.allocator.like(operands[0]), self.new_table() if keeps else None
        self._fill(operands, output, table)
        return output, table

    def table(self, operands: Operands) -> Tensor:
        self._fill(operands, None, table := self.new_table())
        return table

    def backward(
        self,
        grad_output: Tensor,
        input: Tensor,
        residual: Tensor | None,
        table: Tensor,
        needs: Sequence[bool],
        sums: Tensor | None = None,
    ) -> Gradients:
        grads = (
            self.allocator.like(input) if needs[0] else None,
            *self._new_others(residual, needs),
        )
        self._backward(grad_output, input, residual, table, *grads, sums, None)
        return grads

    def pull(
        self,
        grad_output: Tensor,
        input: Tensor,
        residual: Tensor | None,
        table: Tensor,
        needs: Sequence[bool],
        sums: Tensor | None,
    ) -> Gradients:
        pull, others = self._new_pull(), self._new_others(residual, needs)
        self._backward(grad_output, input, residual, table, None, *others, sums, pull)
        return pull, *others

    def _fill(self, operands: Operands, output: Tensor | None, table: Tensor | None) -> None:
        parts = 0 if operands[7] is None else operands[7].shape[1]
        self._forward(parts, *operands, output, table)

    def _new_others(self, residual: Tensor | None, needs: Sequence[bool]) -> Gradients:
        gated = None if residual is None else self.allocator.like(residual)
        return gated, *self.new_affine(needs[2], needs[3])
