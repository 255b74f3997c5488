"""Lets a BatchNorm ask the convolution before it for the statistics of its output.

The request travels beside the call, so that operators and derivatives need not know of it. A plan
that cannot answer ignores it.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Request(threading.local):
    is_open = False
    answer: tuple[Tensor, Tensor] | None = None  # An output, and its `moments`.


request = _Request()


def measured(convolve: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
    """The output and, if its kernel took them, its `moments` for `batch_norm_act`."""
    request.is_open = True
    try:
        output, given = convolve(), request.answer
    finally:
        request.is_open, request.answer = False, None
    if given and given[0].is_set_to(output) and given[0]._version == 0:
        return output, given[1]
    return output, None


def unmeasured(convolve: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Hides the request from a step whose result is not the output."""
    if not request.is_open:
        return convolve(*arguments)
    request.is_open = False
    try:
        return convolve(*arguments)
    finally:
        request.is_open = True


def is_requested() -> bool:
    """An inference tensor has no version, to show that it changed after it was measured."""
    return request.is_open and not torch.is_inference_mode_enabled()


def answer(output: Tensor, parts: int) -> Tensor:
    """The `moments` that the kernel which writes this output must fill."""
    moments = output.new_empty((output.shape[1], parts, 3), dtype=torch.float32)
    request.answer = output, moments
    return moments
