"""The branches in torch's operators and our convolutions, for any tensor and geometry."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdw import dispatch
from fastdw.autograd import Operators
from fastdw.norm.branches.plan import BRANCHES, TABLES, BranchPlan, Tensors
from fastdw.norm.problem import BIAS, MEAN, SCALE, TABLE_ROWS, VARIANCE
from fastdw.norm.reference import batch_table, track, widened
from fastdw.problem import Window


def centred(weight: Tensor, size: Sequence[int]) -> Tensor:
    """A branch's weight in the middle of a filter of this size."""
    down, across = (size[0] - weight.shape[2]) // 2, (size[1] - weight.shape[3]) // 2
    if not (down or across):
        return weight
    padded = torch.constant_pad_nd(weight, (across, across, down, down))
    # ONNX's tracing exporter needs a filter's shape, and loses it in a padding.
    return padded.reshape([*map(int, padded.shape)]) if torch.jit.is_tracing() else padded


def merged_filter(weights: Sequence[Tensor], tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The filter and bias that give the sum of the branches, each normalised by its table."""
    size = weights[0].shape[2:]
    terms = [
        centred(weight, size) * table[SCALE].view(-1, 1, 1, 1)
        for weight, table in zip(weights, tables, strict=True)
    ]
    shifts = [table[BIAS] - table[SCALE] * table[MEAN] for table in tables]
    return sum(terms[1:], terms[0]), sum(shifts[1:], shifts[0])


def batch_tables(input: Tensor, parameters: Tensors, window: Window, eps: float) -> list[Tensor]:
    """Each branch's output is dropped before the next is made, unless autograd keeps it."""
    gains, shifts = parameters[BRANCHES : 2 * BRANCHES], parameters[2 * BRANCHES :]
    return [
        batch_table(_branch(input, parameters, b, window), gains[b], shifts[b], eps)
        for b in range(BRANCHES)
    ]


def _branch(input: Tensor, weights: Tensors, index: int, window: Window) -> Tensor:
    weight = centred(weights[index], weights[0].shape[2:]).to(input.dtype)
    return Operators(window).forward(input, [weight], None)


class Recomputed(BranchPlan):
    """Computes each branch's output again in the backward, so it too saves none."""

    def forward(self, input: Tensor, parameters: Tensors, running: Tensors) -> Tensors:
        _, momentum, eps, _ = self.norm.settings
        with torch._C._DisableAutocast():
            tables = batch_tables(input, parameters, self.problem.window, eps)
        for b, table in enumerate(tables):
            own = running[3 * b : 3 * b + 3]
            track(own, table[MEAN], table[VARIANCE], self.norm.population, momentum)
        weights = parameters[:BRANCHES]
        filter, bias = merged_filter(weights, tables)
        saved = torch.cat([*tables, *[widened(weight).flatten(1).t() for weight in weights]])
        return input.new_empty(filter.shape).copy_(filter), bias.to(input.dtype), saved

    def backward(
        self, input: Tensor, saved: Tensor, grads: Tensors, needs_input: bool
    ) -> tuple[Tensor | None, Tensor]:
        problem, norm = self.problem, self.norm
        of_filter, of_bias, grad_input = widened(grads[0]), widened(grads[1]), grads[2]
        high, wide = size = of_filter.shape[2:]
        rows = saved[TABLES:].split([high * wide, high, wide])
        shapes = (high, wide), (high, 1), (1, wide)
        to_weights, to_gains = [], []
        for table, taps, shape in zip(saved[:TABLES].split(TABLE_ROWS), rows, shapes, strict=True):
            weight = centred(taps.t().reshape(-1, 1, *shape), size)
            inverse = (table[VARIANCE] + norm.settings.eps).rsqrt()
            to_gain = inverse * ((of_filter * weight).sum((1, 2, 3)) - table[MEAN] * of_bias)
            share = table[SCALE] / norm.population
            mean, slope, offset = (
                values.view(-1, 1, 1)
                for values in (table[MEAN], -share * inverse * to_gain, -share * of_bias)
            )
            weights = [weight.to(input.dtype).contiguous()]
            call = dispatch.call(input, weights, None, problem.window)
            with torch._C._DisableAutocast():
                pull = torch.addcmul(offset, call.forward(input, weights, None) - mean, slope)
                to_input, to_weight, _ = call.backward(
                    pull.to(input.dtype), input, weights, (needs_input, True, False)
                )
            if to_input is not None:
                grad_input = to_input if grad_input is None else to_input.add_(grad_input)
            whole = to_weight + table[SCALE].view(-1, 1, 1, 1) * of_filter
            top, left = (high - shape[0]) // 2, (wide - shape[1]) // 2
            to_weights.append(whole[:, :, top : high - top, left : wide - left].flatten())
            to_gains.append(to_gain)
        flat = torch.cat([*to_weights, *to_gains, *[of_bias] * BRANCHES]).to(norm.parameter_dtype)
        return grad_input if needs_input else None, flat
