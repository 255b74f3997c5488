"""The branches on the `cpu` backend: one native call each way."""

import torch
from torch import Tensor

from fastdw.backends import cpu
from fastdw.norm.branches.plan import BRANCHES, BranchPlan, Tensors
from fastdw.norm.cpu import statistics
from fastdw.norm.problem import Settings
from fastdw.problem import Problem


class CpuBranches(BranchPlan):
    takes_output_gradient = True

    def __init__(self, problem: Problem, parameter_dtype: torch.dtype, settings: Settings) -> None:
        super().__init__(problem, parameter_dtype, settings)
        shared, geometry = statistics(self.norm), cpu.native_geometry(problem)
        self._operator = cpu.native_module().CpuBranches(shared, geometry)

    def forward(self, input: Tensor, parameters: Tensors, running: Tensors) -> Tensors:
        results = self.new_results()
        norms = [
            tensor
            for b in range(BRANCHES)
            for tensor in (*parameters[b + BRANCHES :: BRANCHES], *running[3 * b : 3 * b + 3])
        ]
        self._operator.forward(input, *parameters[:BRANCHES], *norms, *results)
        return results

    def backward(
        self, input: Tensor, saved: Tensor, grads: Tensors, needs_input: bool
    ) -> tuple[Tensor | None, Tensor]:
        results = self.new_gradients(input, needs_input)
        self._operator.backward(input, saved, *grads, *results)
        return results
