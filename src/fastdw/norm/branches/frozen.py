"""The filter and bias of any three branches under frozen statistics, anew at every call."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastdw import dispatch
from fastdw.backends.cuda.runtime import Runner
from fastdw.errors import ArgumentError, BackendError
from fastdw.norm.branches import cuda
from fastdw.norm.branches.plan import BRANCHES, Tensors
from fastdw.norm.branches.reference import merged_filter
from fastdw.norm.call import lookup_key
from fastdw.norm.functional import affine
from fastdw.norm.ops import is_eager
from fastdw.norm.plan import choose
from fastdw.norm.reference import make_table

_calls: Any = dispatch.calls


def frozen_filter(
    weights: Sequence[Tensor], norms: Sequence[Any], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Differentiable. Without gradients a GPU takes one launch, in place of about thirty."""
    for norm in norms:
        if getattr(norm, "running_mean", None) is None:
            raise ArgumentError(f"fusing needs running statistics, and {norm} has none")
    states = [(norm.running_mean, norm.running_var, *affine(norm)) for norm in norms]
    if len(norms) == BRANCHES and not torch.compiler.is_compiling():
        tensors = (*weights, *states[0], *states[1], *states[2])
        if run := _launch(tensors, tuple(norm.eps for norm in norms), dtype):
            square = weights[0]
            results = (
                torch.empty_like(square, dtype=dtype),
                square.new_empty(len(square), dtype=dtype),
            )
            run(tensors, results)
            return results
    tables = [make_table(*state, norm.eps) for state, norm in zip(states, norms, strict=True)]
    filter, bias = merged_filter(weights, tables)
    return filter.to(dtype), bias.to(dtype)


def _launch(tensors: Tensors, eps: tuple[float, ...], dtype: torch.dtype) -> Runner | None:
    key, given = lookup_key(tensors, "frozen branches", eps, dtype)
    if forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    ):
        return None
    if (found := _calls.get(key, given)) is None:
        if not is_eager(tensors):
            return None
        run = None
        if len(set(eps)) == 1 and _is_regular(given):
            with suppress(BackendError):  # The convolution refuses for a forced backend.
                load = partial(cuda.load_fold, given[0], eps[0], dtype)
                run = choose(given[0].device, {"cuda": load})
        found = _calls.put(key, given, (run,))
    return found[0]


def _is_regular(given: Sequence[Tensor]) -> bool:
    square = given[0]
    outputs, inputs, high, wide = square.shape
    shapes = [square.shape, (outputs, inputs, high, 1), (outputs, inputs, 1, wide)]
    shapes += [(outputs,)] * (len(given) - BRANCHES)
    layout = torch.contiguous_format if square.is_contiguous() else torch.channels_last
    return 0 < square.numel() < 2**31 and all(
        (tensor.shape, tensor.dtype, tensor.device) == (shape, square.dtype, square.device)
        and tensor.is_contiguous(
            memory_format=layout if len(shape) == 4 else torch.contiguous_format
        )
        for tensor, shape in zip(given, shapes, strict=True)
    )
