"""Lets a BatchNorm ask the convolution before it for the statistics of its output.

The request travels beside the call, so that operators and derivatives need not know of it. A plan
that cannot answer ignores it.
"""

import threading
from collections.abc import Callable

from torch import Tensor


class _Request(threading.local):
    is_open = False
    answer: tuple[Tensor, Tensor] | None = None  # An output, and its `moments`.


request = _Request()


def measured(convolve: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
    """The output and, if its kernel took them, its `moments` for `batch_norm_act`."""
    request.is_open = True
    try:
        output, answer = convolve(), request.answer
    finally:
        request.is_open, request.answer = False, None
    if answer and answer[0].is_set_to(output) and answer[0]._version == 0:
        return output, answer[1]
    return output, None
