"""BatchNorm on the `cuda` backend: three launches each way, or one under frozen statistics."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fastdw.backends import cuda
from fastdw.backends.cuda.emulator import Emulator
from fastdw.backends.cuda.runtime import Runner, Runtime, aligned
from fastdw.backends.cuda.source import Launch
from fastdw.backends.plan import Gradients
from fastdw.norm import launches
from fastdw.norm.plan import NormPlan, require_support
from fastdw.norm.problem import Norm, Operands

Tensors = tuple[Tensor | None, ...]
Updater = Callable[[Tensors, Tensors, Tensors], None]


def load_updating(runtime: Runtime, launch: Launch, running: int) -> Updater:
    """Loads a step that ends with `running` tensors, in threes of mean, variance and count, which
    it updates in place; see `Updating` and `Finisher` in csrc/cuda/moments.cuh.
    """
    emulated, cumulative = isinstance(runtime, Emulator), launch.params.momentum < 0
    tensors = launch.kernel.tensors + running * (2 if emulated else 1)
    run = runtime.load(launch._replace(kernel=launch.kernel._replace(tensors=tensors)))

    def update(reads: Tensors, writes: Tensors, statistics: Tensors) -> None:
        if cumulative and (counts := [t for t in statistics[2::3] if t is not None]):
            torch._foreach_add_(counts, 1)
        if emulated:
            reads += tuple(None if tensor is None else tensor.clone() for tensor in statistics)
        run(reads, writes + statistics)

    return update


def load_fold(norm: Norm, weight_dtype: torch.dtype) -> Runner:
    require_support(norm, cuda.device_type())
    return cuda.runtime_for(norm.device).load(launches.fold(norm, weight_dtype))


class CudaNorm(NormPlan):
    """Each launch is planned and compiled at its first use."""

    def __init__(self, norm: Norm) -> None:
        super().__init__(norm)
        require_support(norm, cuda.device_type())
        launches.geometry(norm)  # It may refuse.
        self._runtime = cuda.runtime_for(norm.device)
        self._training = norm.settings.training
        self._finishes: dict[int, Updater] = {}

    def forward(self, operands: Operands, keeps: bool) -> tuple[Tensor, Tensor | None]:
        input, residual, weight, bias, mean, variance, batches, moments = operands
        input = aligned(input)
        if residual is not None:
            residual = aligned(residual)
        output = torch.empty_like(input)
        if not self._training:
            kept = self.new_table() if keeps else None
            self._forward((input, residual, mean, variance, weight, bias), (output, kept))
            return output, kept
        if moments is None:
            run, parts = self._moments
            moments = self.new_floats(self.norm.shape[1], parts, 3)
            run((input,), (moments,))
        else:
            parts = moments.shape[1]
        if parts not in self._finishes:
            launch = launches.per_channel("moments.cuh", "finish_moments", 4, self.norm, parts)
            self._finishes[parts] = load_updating(self._runtime, launch, 3)
        table = self.new_table()
        self._finishes[parts]((moments, weight, bias), (table,), (mean, variance, batches))
        self._forward((input, residual, table), (output,))
        return output, table

    def backward(
        self,
        grad_output: Tensor,
        input: Tensor,
        residual: Tensor | None,
        table: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        grad, input = aligned(grad_output), aligned(input)
        grad_input = grad_residual = slopes = None
        if residual is not None:
            residual, grad_residual = aligned(residual), torch.empty_like(input)
        grad_weight, grad_bias = self.new_parameter(needs[2]), self.new_parameter(needs[3])
        if self._training or residual is not None or needs[2] or needs[3]:
            add, finish, parts = self._sums
            channels = self.norm.shape[1]
            sums, slopes = self.new_floats(channels, parts, 2), self.new_floats(2, channels)
            add((grad, input, residual, table), (sums, grad_residual))
            finish((sums, table), (slopes, grad_weight, grad_bias))
        if needs[0]:
            grad_input = torch.empty_like(input)
            grad = grad if grad_residual is None else grad_residual
            self._backward((grad, input, table, slopes), (grad_input,))
        return grad_input, grad_residual, grad_weight, grad_bias

    @cached_property
    def _moments(self) -> tuple[Runner, int]:
        launch = launches.walk(launches.MOMENTS, self.norm, self._runtime.device)
        return self._runtime.load(launch), launches.totals(launch)

    @cached_property
    def _forward(self) -> Runner:
        norm, runtime = self.norm, self._runtime
        step = launches.FORWARD if self._training else launches.FROZEN
        return runtime.load(
            launches.walk(step, norm, runtime.device, norm.settings.activation, norm.residual)
        )

    @cached_property
    def _sums(self) -> tuple[Runner, Runner, int]:
        norm, runtime = self.norm, self._runtime
        launch = launches.walk(
            launches.SUMS, norm, runtime.device, norm.settings.activation, norm.gates_residual
        )
        parts = launches.totals(launch)
        finish = launches.per_channel("norm.cuh", "finish_sums", 5, norm, parts)
        return runtime.load(launch), runtime.load(finish), parts

    @cached_property
    def _backward(self) -> Runner:
        norm, runtime = self.norm, self._runtime
        activation = None if norm.residual else norm.settings.activation
        return runtime.load(launches.walk(launches.BACKWARD, norm, runtime.device, activation))
