"""The separable plan: one kernel for each pass where that pays, and two steps elsewhere."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastdw.backends.composed import composed
from fastdw.backends.cuda import depthwise, fused, fused_backward, fused_wide, tiles, transpose
from fastdw.backends.cuda.depthwise import Finish
from fastdw.backends.cuda.runtime import Runner, Runtime, aligned, unspilled
from fastdw.backends.cuda.source import Launch
from fastdw.backends.matmul import convolution_uses_tf32
from fastdw.backends.plan import Gradients, Plan
from fastdw.backends.unfused import Unfused
from fastdw.problem import Problem

# The most outputs at which the planner fuses, by `channels_last`. Beyond them the tiles shrink, and
# the kernels' instructions take about as long as the passes over memory that they save.
FORWARD_LIMIT = {False: 128, True: 256}
BACKWARD_LIMIT = {False: 64, True: 128}


def plan(
    problem: Problem, runtime: Runtime, pointwise: Plan, rank: int | None = None, wide: bool = False
) -> Plan:
    inner = partial(Separable, runtime=runtime, pointwise=pointwise, rank=rank, wide=wide)
    outer = ("input_activation", "residual", "activation")
    return composed(problem, inner, outer, ("input_activation",))


class Separable(Unfused):
    """Each pass is planned and compiled at its first use. `rank` is its place in the shortlist;
    without one the limits apply."""

    def __init__(
        self,
        problem: Problem,
        runtime: Runtime,
        pointwise: Plan,
        rank: int | None = None,
        wide: bool = False,
    ) -> None:
        super().__init__(problem, depthwise.plan(problem.depthwise, runtime), pointwise)
        self._runtime, self._rank = runtime, rank
        self._options = partial((fused_wide if wide else fused).options, problem)
        self._fits = self._pays(FORWARD_LIMIT) and any(self._options(runtime.device))
        self._fused: Runner | None = None
        self._backwards: dict[bool, _Backward | None] = {}
        if self._fuses():
            self.name = "cuda:wide" if wide else "cuda:fused"

    def prepare(self) -> None:
        if not all((self._forward(), self._backward(True))):
            super().prepare()

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        run = self._forward()
        if run is None:
            return super().forward(input, weights, bias)
        options, output = self.problem.options, self.new_output(input)
        reads = (
            *(aligned(input), aligned(weights[0]), aligned(weights[1]), bias),
            weights[2] if options.depthwise_bias else None,
            weights[2 + options.depthwise_bias] if options.D else None,
            aligned(weights[-1]) if options.residual else None,
        )
        run(reads, (output,))
        return output

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        backward = self._backward(needs[0]) if needs[1] and needs[2] else None
        if backward is None:
            return super().backward(grad_output, input, weights, needs)
        grads = self.new_gradients(weights, (*needs[:3], False))[:3]
        backward.run(grad_output, input, weights, grads)
        return *grads, grad_output.sum([0, *range(2, grad_output.dim())]) if needs[3] else None

    def has_forward(self) -> bool:
        """Whether the forward is one kernel, options included."""
        return self._forward() is not None

    def _pays(self, limit: dict[bool, int]) -> bool:
        return self._rank is not None or self.problem.pointwise <= limit[self.problem.channels_last]

    def _fuses(self) -> bool:
        """Tensor cores have no true fp32, and the user may change the flag between calls."""
        return self._fits and (self.problem.dtype != torch.float32 or convolution_uses_tf32())

    def _choose(self, options: partial) -> Launch | None:
        return unspilled(
            lambda device: tiles.ranked(options(device), self._rank or 0), self._runtime
        )

    def _forward(self) -> Runner | None:
        if not self._fuses():
            return None
        if self._fused is None:
            launch = self._choose(self._options)
            self._fused = launch and self._runtime.load(launch)
            self._fits = launch is not None
        return self._fused

    def _backward(self, needs_input: bool) -> "_Backward | None":
        if needs_input not in self._backwards:
            options = partial(fused_backward.options, self.problem, needs_input)
            launch = self._choose(options) if self._pays(BACKWARD_LIMIT) else None
            self._backwards[needs_input] = launch and _Backward(self.problem, self._runtime, launch)
        return self._backwards[needs_input]


class _Backward:
    def __init__(self, problem: Problem, runtime: Runtime, launch: Launch) -> None:
        self._run, self._transpose = runtime.load(launch), None
        if not problem.channels_last:
            shape = problem.batch, problem.pointwise, problem.height.out * problem.width.out
            self._transpose = runtime.load(transpose.launch(problem.dtype, *shape))
        self._finishes = (
            Finish(problem, runtime, launch.parts),
            Finish(problem, runtime, fused_backward.pointwise_parts(launch), pointwise=True),
        )

    def run(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], grads: Gradients
    ) -> None:
        grad_output = aligned(grad_output)
        if self._transpose:
            planar, grad_output = grad_output, torch.empty_like(grad_output)
            self._transpose((planar,), (grad_output,))
        sums = [finish.new_sums(input) for finish in self._finishes]
        self._run((grad_output, aligned(input), *map(aligned, weights)), (grads[0], *sums))
        for finish, partial_sums, grad in zip(self._finishes, sums, grads[1:], strict=True):
            finish.run((partial_sums,), (grad, None))
