"""The options that a backend does not fuse, as torch's elementwise operators around its plans."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from fastdw import activations
from fastdw.backends.plan import Gradients, Plan
from fastdw.problem import PLAIN, Options, Problem

Planner = Callable[[Problem], Plan]
# `Unfused` applies those between the two steps of a separable problem, and `precomposed` a D.
_OUTER = ("input_activation", "residual", "activation")


def composed(
    problem: Problem,
    planner: Planner,
    forward: Collection[str] = (),
    backward: Collection[str] = (),
) -> Plan:
    """A plan for a problem with any options, from `planner`'s plans for problems with fewer.

    `forward` and `backward` name the fields of `Options` that those plans fuse in each pass.
    Forward, "preactivation" says that they also have `forward_keeping`. Backward, "activation"
    says that they have their own `backward_activated`.
    """
    if problem.options == PLAIN:
        return planner(problem)
    return Composed(problem, planner, forward, backward)


class Composed(Plan):
    """Both passes are differentiable if those of the inner plans are."""

    allocates_output = False

    def __init__(
        self,
        problem: Problem,
        planner: Planner,
        forward: Collection[str],
        backward: Collection[str],
    ) -> None:
        super().__init__(problem)
        options = self._options = problem.options
        planned: list[_Part] = []

        def part(fused: Collection[str]) -> _Part:
            inner = options.without(*(name for name in _OUTER if name not in fused))
            if options.residual and not inner.residual:
                inner = inner.without("activation")
            for earlier in planned:
                if earlier.fused == inner:
                    return earlier
            planned.append(_Part(planner(problem._replace(options=inner)), inner, options))
            return planned[-1]

        self._forward = self._keeping = part(forward)
        if options.keeps_preactivation and "preactivation" not in forward:
            self._keeping = part(set(forward) - {"activation"})
        self._backward = part({*backward, "residual"} if "activation" in backward else backward)
        self.name = self._forward.plan.name + "+elementwise" * (self._forward.fused != options)
        self.differentiable = all(each.plan.differentiable for each in planned)

    def prepare(self) -> None:
        self._forward.plan.prepare()
        self._backward.plan.prepare()

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        part = self._forward
        output = self._preactivation(part, input, weights, bias)
        if part.activation is None:
            return output
        functions = activations.IN_PLACE if self._owns(output) else activations.FUNCTIONS
        return functions[part.activation](output)

    def forward_keeping(
        self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        part = self._keeping
        if part.activation is None:
            return part.plan.forward_keeping(part.activated(input), weights, bias)
        kept = self._preactivation(part, input, weights, bias)
        return activations.FUNCTIONS[part.activation](kept), kept

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        return self._gradients(self._backward.plan.backward, (grad_output,), input, weights, needs)

    def backward_activated(
        self,
        grad_output: Tensor,
        kept: Tensor,
        input: Tensor,
        weights: Sequence[Tensor],
        needs: Sequence[bool],
    ) -> Gradients:
        if self._backward.activation is not None:
            return super().backward_activated(grad_output, kept, input, weights, needs)
        inner = self._backward.plan.backward_activated
        return self._gradients(inner, (grad_output, kept), input, weights, needs)

    def _preactivation(
        self, part: "_Part", input: Tensor, weights: Sequence[Tensor], bias: Tensor | None
    ) -> Tensor:
        """Everything but an activation that is left to the composition."""
        if not part.residual:
            return part.plan.forward(part.activated(input), weights, bias)
        output = part.plan.forward(part.activated(input), weights[:-1], bias)
        return output.add_(weights[-1]) if self._owns(output) else output + weights[-1]

    def _gradients(
        self,
        inner: Callable[..., Gradients],
        leading: Sequence[Tensor],
        input: Tensor,
        weights: Sequence[Tensor],
        needs: Sequence[bool],
    ) -> Gradients:
        part = self._backward
        is_read = any(needs[1:-1]) or self._options.depthwise_activation
        grad_input, *grads = inner(
            *leading, part.activated(input) if is_read else input, weights, needs
        )
        if part.input_activation and grad_input is not None:
            grad_input = activations.gradient(part.input_activation, input, grad_input)
        return (grad_input, *grads)

    def _owns(self, tensor: Tensor) -> bool:
        """Whether it may be overwritten. Torch's plans also run under `vmap` and tracers."""
        return not (self.differentiable or tensor.requires_grad)


class _Part:
    """An inner plan, and the options that it leaves."""

    def __init__(self, plan: Plan, fused: Options, wanted: Options) -> None:
        self.plan, self.fused = plan, fused
        self.input_activation = None if fused.input_activation else wanted.input_activation
        self.residual = wanted.residual and not fused.residual
        self.activation = None if fused.activation else wanted.activation

    def activated(self, input: Tensor) -> Tensor:
        name = self.input_activation
        return input if name is None else activations.FUNCTIONS[name](input)
