"""The pointwise step as torch's matrix products, at the precision of torch's convolution."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastdw.backends import reference
from fastdw.backends.plan import Gradients, Plan
from fastdw.backends.unfused import pointwise_step
from fastdw.problem import Problem

_FLAGS: Any = torch.backends
_precision_lock = threading.RLock()


def convolution_uses_tf32() -> bool:
    """Whether torch's own fp32 convolution on a GPU would round its operands to TF32."""
    flags = _FLAGS.cudnn.conv if _FLAGS.cudnn.enabled else _FLAGS.cuda.matmul
    return bool(flags.fp32_precision == "tf32")


class Matmul(Plan):
    """Both passes are differentiable while gradients are enabled."""

    name = "matmul"
    allocates_output = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(pointwise_step(problem))
        self._pixels = problem.height.out * problem.width.out

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        with self._precision():
            return self._product(weights[0].flatten(1), input, bias)

    def backward(
        self, grad_output: Tensor, input: Tensor, weights: Sequence[Tensor], needs: Sequence[bool]
    ) -> Gradients:
        weight = weights[0]
        with self._precision():
            # `input` has just been written, and its gradient is read next: both may stay in cache.
            grad_weight = self._grad_weight(grad_output, input) if needs[1] else None
            grad_bias = grad_output.sum([0, *range(2, grad_output.dim())]) if needs[2] else None
            return (
                self._product(weight.flatten(1).t(), grad_output, None) if needs[0] else None,
                None if grad_weight is None else grad_weight.view(weight.shape),
                grad_bias,
            )

    def _product(self, matrix: Tensor, image: Tensor, bias: Tensor | None) -> Tensor:
        """Applies a matrix to the channels of every pixel."""
        batch, _, *size = image.shape
        if self.problem.channels_last:
            rows = torch.nn.functional.linear(_pixel_rows(image), matrix, bias)
            return rows.view(batch, *size, matrix.shape[0]).movedim(-1, 1)
        matrices, planes = matrix.expand(batch, -1, -1), image.flatten(2)
        if bias is None:
            return torch.bmm(matrices, planes).unflatten(2, size)
        return torch.baddbmm(bias.unsqueeze(1), matrices, planes).unflatten(2, size)

    def _grad_weight(self, grad_output: Tensor, input: Tensor) -> Tensor:
        inputs, outputs = self.problem.channels, self.problem.pointwise
        # One matrix for each image is smaller than transposed copies only where planes are large.
        if self.problem.channels_last or inputs * outputs > self._pixels * (inputs + outputs):
            left, right = _pixel_rows(grad_output).t()[None], _pixel_rows(input)[None]
        else:
            left, right = grad_output.flatten(2), input.flatten(2).mT
        if input.is_cuda and input.dtype != torch.float32 and not torch.is_grad_enabled():
            partial = torch.bmm(left, right, out_dtype=torch.float32)
        else:
            wide = torch.promote_types(input.dtype, torch.float32)
            partial = torch.bmm(left.to(wide), right.to(wide))
        return (partial[0] if len(partial) == 1 else partial.sum(0)).to(input.dtype)

    def _precision(self) -> AbstractContextManager[None]:
        if self.problem.dtype != torch.float32:
            return nullcontext()
        if self.problem.device.type == "cuda":
            return _set_precision(_FLAGS.cuda.matmul, "tf32" if convolution_uses_tf32() else "ieee")
        return _set_precision(_FLAGS.mkldnn.matmul, _FLAGS.mkldnn.conv.fp32_precision)


class RaggedMatmul(Matmul):
    """For pixel rows that end inside a 32-byte sector. There cuBLAS and cuDNN tied on an H100, but
    for 87,616 rows of 728 channels, where cuDNN's forward took 160 us and cuBLAS's 222."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._convolution = reference.pointwise(problem)

    def forward(self, input: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        if bias is None:  # Torch's convolution would add it in a pass of its own.
            return self._convolution.forward(input, weights, None)
        return super().forward(input, weights, bias)


def gpu_pointwise(problem: Problem, forced: bool) -> Plan:
    """Only 16-bit pixel rows are a plain matrix product; torch's 1x1 kernels cover the rest."""
    if forced:
        return Matmul(problem)
    if not problem.channels_last or problem.dtype.itemsize != 2:
        return reference.pointwise(problem)
    is_ragged = problem.depthwise_channels % 16 or problem.pointwise % 16
    return RaggedMatmul(problem) if is_ragged else Matmul(problem)


def _pixel_rows(image: Tensor) -> Tensor:
    return image.movedim(1, -1).flatten(0, -2)


@contextmanager
def _set_precision(flags: Any, precision: str) -> Iterator[None]:
    """Torch has no precision argument for a matrix product, only this process-wide flag."""
    with _precision_lock:
        previous = flags.fp32_precision
        if {previous, precision} != {"none", "ieee"} and previous != precision:
            flags.fp32_precision = precision
            try:
                yield
            finally:
                flags.fp32_precision = previous
            return
    yield
