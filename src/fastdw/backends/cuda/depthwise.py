"""The depthwise plan: which launches make up a pass, and the tensors that they get."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from fastdw.backends.composed import composed
from fastdw.backends.cuda import general, planner
from fastdw.backends.cuda.runtime import Runner, Runtime, aligned, unspilled
from fastdw.backends.cuda.source import Launch
from fastdw.backends.cuda.tiled import Needs
from fastdw.backends.plan import Gradients, Plan
from fastdw.problem import PLAIN, Problem

TRAINING = Needs(True, True, False)


def plan(problem: Problem, runtime: Runtime, rank: int = 0) -> Plan:
    inner = partial(Depthwise, runtime=runtime, rank=rank)
    return composed(problem, inner, ("input_activation", "activation"), ("input_activation",))


class Depthwise(Plan):
    """Each pass is planned and compiled at its first use. `rank` is its place in the shortlist."""

    def __init__(self, problem: Problem, runtime: Runtime, rank: int = 0) -> None:
        super().__init__(problem)
        self._runtime, self._rank = runtime, rank
        self._backwards: dict[tuple[bool, ...], list[_Step] | None] = {}
        self.name = f"cuda:{planner.family(problem, runtime.device)}"

    def prepare(self) -> None:
        if not (self._forward and self._backward(TRAINING)):
            self._general.prepare()

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        run = self._forward
        if run is None:
            return self._general.forward(input, weights, bias)
        output = self.new_output(input)
        run((aligned(input), None, aligned(weights[0]), bias), (output, None))
        return output

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        steps = self._backward(tuple(needs))
        if steps is None:
            return self._general.backward(grad_output, input, weights, needs)
        grads = self.new_gradients(weights, needs)
        reads = aligned(grad_output), aligned(input), aligned(weights[0]), None
        for run, writes, finish in steps:
            sums = finish and finish.new_sums(input)
            run(reads, (grads[0] if writes else None, sums))
            if finish:
                finish.run((sums,), grads[1:])
        return grads

    def _choose(self, needs: Needs | None) -> Launch | None:
        return unspilled(
            partial(planner.choose, self.problem, needs, rank=self._rank), self._runtime
        )

    @cached_property
    def _forward(self) -> Runner | None:
        launch = self._choose(None)
        return launch and self._runtime.load(launch)

    def _backward(self, needs: tuple[bool, ...]) -> "list[_Step] | None":
        """One pass or, where its sums do not fit in registers, one for each kind."""
        if needs not in self._backwards:
            wanted = Needs(*needs)
            steps = [self._step(wanted)] if any(wanted) else []
            if not all(steps) and wanted.sums == 2:
                halves = Needs(True, False, False), wanted._replace(input=False)
                steps = [*map(self._step, halves)]
            self._backwards[needs] = [*filter(None, steps)] if all(steps) else None
        return self._backwards[needs]

    def _step(self, needs: Needs) -> "_Step | None":
        launch = self._choose(needs)
        return launch and (
            self._runtime.load(launch),
            needs.input,
            Finish(self.problem, self._runtime, launch.parts) if any(needs[1:]) else None,
        )

    @cached_property
    def _general(self) -> Plan:
        return composed(self.problem, partial(General, runtime=self._runtime))


class Finish:
    """Adds the partial sums that a backward launch leaves, into the parameters' gradients."""

    def __init__(
        self, problem: Problem, runtime: Runtime, parts: int, pointwise: bool = False
    ) -> None:
        launch = general.finish(problem, parts, pointwise)
        self.run = runtime.load(launch)
        self._count = parts * launch.params.filters * (launch.params.taps + 1)

    def new_sums(self, like: Tensor) -> Tensor:
        return like.new_empty(self._count, dtype=torch.float32)


_Step = tuple[Runner, bool, Finish | None]  # A backward launch, and whether it writes grad_input.


class General(Plan):
    """Any geometry, with no options."""

    name = "cuda:general"

    def __init__(self, problem: Problem, runtime: Runtime) -> None:
        assert problem.options == PLAIN
        super().__init__(problem)
        self._runtime = runtime

    def prepare(self) -> None:
        _ = self._forward, self._to_input, self._to_weight

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        output = self.new_output(input)
        self._forward((input, self._laid_out(weights[0]), bias), (output,))
        return output

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        grads = self.new_gradients(weights, needs)
        if needs[0]:
            self._to_input((grad_output, self._laid_out(weights[0]), None), grads[:1])
        if any(needs[1:]):
            run, finish = self._to_weight
            sums = finish.new_sums(input)
            run((grad_output, input), (sums,))
            finish.run((sums,), grads[1:])
        return grads

    @cached_property
    def _forward(self) -> Runner:
        return self._runtime.load(general.convolution(self.problem, False))

    @cached_property
    def _to_input(self) -> Runner:
        return self._runtime.load(general.convolution(self.problem, True))

    @cached_property
    def _to_weight(self) -> tuple[Runner, Finish]:
        launch = general.weight_gradient(self.problem, self._runtime.device)
        return self._runtime.load(launch), Finish(self.problem, self._runtime, launch.parts)

    def _laid_out(self, weight: Tensor) -> Tensor:
        return weight.flatten(1).t().contiguous() if self.problem.channels_last else weight
