"""The plans of the `cuda` backend: which launches make up a pass, and the tensors they get.

Each pass is planned and compiled at its first use.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastdw.backends.cuda import fused, fused_backward, general, planner, tiles, transpose
from fastdw.backends.cuda.runtime import Runner, Runtime, unspilled
from fastdw.backends.cuda.source import Launch
from fastdw.backends.cuda.tiled import Needs
from fastdw.backends.matmul import convolution_uses_tf32
from fastdw.backends.plan import Gradients, Plan
from fastdw.backends.unfused import Unfused
from fastdw.problem import Problem


class Depthwise(Plan):
    """Tiled wherever it can be, and general elsewhere."""

    def __init__(self, problem: Problem, runtime: Runtime) -> None:
        super().__init__(problem)
        self._runtime = runtime
        self._forward: tuple[Runner, bool] | None = None
        self._backwards: dict[tuple[bool, ...], _Backward] = {}
        first = next(planner.options(problem, None, runtime.device), None)
        self.name = f"cuda:{first[1].kernel.function.removesuffix('_pass') if first else 'general'}"

    def prepare(self) -> None:
        self._load_forward()
        self._load_backward((True, True, False))

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        output = self.new_output(input)
        run, is_tiled = self._load_forward()
        if is_tiled:
            run((_aligned(input), None, _aligned(weights[0]), bias), (output, None))
        else:
            run((input, _general_weight(self.problem, weights[0]), bias), (output,))
        return output

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        grads = self.new_gradients(weights, needs)
        if any(needs):
            backward = self._load_backward(tuple(needs))
            backward.run(grad_output, input, weights[0], grads)
        return grads

    def _load_forward(self) -> tuple[Runner, bool]:
        if self._forward is None:
            launch = unspilled(partial(planner.choose, self.problem, None), self._runtime)
            run = self._runtime.load(launch or general.convolution(self.problem, False))
            self._forward = run, launch is not None
        return self._forward

    def _load_backward(self, needs: tuple[bool, ...]) -> "_Backward":
        if needs not in self._backwards:
            self._backwards[needs] = _Backward(self.problem, self._runtime, Needs(*needs))
        return self._backwards[needs]


class _Backward:
    """One tiled launch or up to two general ones, and then the sum of the parts that they leave."""

    def __init__(self, problem: Problem, runtime: Runtime, needs: Needs) -> None:
        self._problem = problem
        self._one_pass = self._to_input = self._to_weight = self._finish = None
        parts = 0
        if launch := unspilled(partial(planner.choose, problem, needs), runtime):
            self._one_pass, parts = runtime.load(launch), launch.parts
        else:
            if needs.input:
                self._to_input = runtime.load(general.convolution(problem, True))
            if needs.weight or needs.bias:
                launch = general.weight_gradient(problem, runtime.device)
                self._to_weight, parts = runtime.load(launch), launch.parts
        if needs.weight or needs.bias:
            self._finish = runtime.load(general.finish(problem, parts))
        self._sums = parts * problem.depthwise_channels * (problem.taps + 1)

    def run(self, grad_output: Tensor, input: Tensor, weight: Tensor, grads: Gradients) -> None:
        sums = input.new_empty(self._sums, dtype=torch.float32) if self._finish else None
        if self._one_pass:
            reads = _aligned(grad_output), _aligned(input), _aligned(weight), None
            self._one_pass(reads, (grads[0], sums))
        if self._to_input:
            self._to_input((grad_output, _general_weight(self._problem, weight), None), grads[:1])
        if self._to_weight:
            self._to_weight((grad_output, input), (sums,))
        if self._finish:
            self._finish((sums,), grads[1:])


class Separable(Unfused):
    """The forward is one kernel where that fits; otherwise, and backward, it is two steps."""

    def __init__(self, problem: Problem, runtime: Runtime, pointwise: Plan) -> None:
        super().__init__(problem, Depthwise(problem.depthwise, runtime), pointwise)
        self._runtime = runtime
        self._fits = any(fused.options(problem, runtime.device))
        self._fused: Runner | None = None
        self._backwards: dict[bool, _FusedBackward | None] = {}
        if self._fuses():
            self.name = "cuda:fused"

    def prepare(self) -> None:
        super().prepare()
        self._load_fused()

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        run = self._load_fused()
        if run is None:
            return super().forward(input, weights, bias)
        output = self.new_output(input)
        run((_aligned(input), _aligned(weights[0]), _aligned(weights[1]), bias), (output,))
        return output

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        backward = self._load_backward(needs[0]) if needs[1] and needs[2] else None
        if backward is None:
            return super().backward(grad_output, input, weights, needs)
        grads = self.new_gradients(weights, (*needs[:3], False))[:3]
        backward.run(grad_output, input, weights, grads)
        return *grads, grad_output.sum([0, *range(2, grad_output.dim())]) if needs[3] else None

    def _load_backward(self, needs_input: bool) -> "_FusedBackward | None":
        if needs_input not in self._backwards:
            options = partial(fused_backward.options, self.problem, needs_input)
            launch = unspilled(lambda device: tiles.cheapest(options(device)), self._runtime)
            self._backwards[needs_input] = launch and _FusedBackward(
                self.problem, self._runtime, launch
            )
        return self._backwards[needs_input]

    def _fuses(self) -> bool:
        """Tensor cores have no true fp32, and the user may change the flag between calls."""
        return self._fits and (self.problem.dtype != torch.float32 or convolution_uses_tf32())

    def _load_fused(self) -> Runner | None:
        if not self._fuses():
            return None
        if self._fused is None:
            launch = unspilled(partial(fused.choose, self.problem), self._runtime)
            self._fused = self._runtime.load(launch) if launch else None
            self._fits = launch is not None
        return self._fused


class _FusedBackward:
    def __init__(self, problem: Problem, runtime: Runtime, launch: Launch) -> None:
        self._run, self._transpose = runtime.load(launch), None
        if not problem.channels_last:
            shape = problem.batch, problem.pointwise, problem.height.out * problem.width.out
            self._transpose = runtime.load(transpose.launch(problem.dtype, *shape))
        finishes = (
            general.finish(problem, launch.parts),
            general.finish(problem, fused_backward.pointwise_parts(launch), pointwise=True),
        )
        self._finishes = [*map(runtime.load, finishes)]
        self._sums = [f.params.parts * f.params.filters * (f.params.taps + 1) for f in finishes]

    def run(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], grads: Gradients
    ) -> None:
        grad_output = _aligned(grad_output)
        if self._transpose:
            planar, grad_output = grad_output, torch.empty_like(grad_output)
            self._transpose((planar,), (grad_output,))
        sums = [input.new_empty(count, dtype=torch.float32) for count in self._sums]
        self._run((grad_output, _aligned(input), *map(_aligned, weights)), (grads[0], *sums))
        for finish, partial_sums, grad in zip(self._finishes, sums, grads[1:], strict=True):
            finish((partial_sums,), (grad, None))


def _aligned(tensor: Tensor) -> Tensor:
    """The tiled kernels copy 16 bytes at a time. Only a view can start off such a boundary."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _general_weight(problem: Problem, weight: Tensor) -> Tensor:
    return weight.flatten(1).t().contiguous() if problem.channels_last else weight
