"""Which fused separable launches the planner takes, where no timed search decides."""

import math
from collections.abc import Iterator

from fastdw.backends.cuda import fused, fused_backward
from fastdw.backends.cuda.device import Device
from fastdw.backends.cuda.tiles import Option
from fastdw.problem import Problem

# In outputs, by `channels_last`. Beyond them the tiles shrink, and the kernels' instructions take
# about as long as the passes over memory that they save.
FORWARD_LIMIT = {False: 128, True: 256}
BACKWARD_LIMIT = {False: 64, True: 128}
# The bytes that the unfused passes moved on an H100's processor, in the time that a fused kernel
# took for one cycle of the model. The library's products are slow on NCHW planes of an odd size.
# The forward's lie a little under their means, so that a close case stays fused.
FORWARD_RATES = {"even planes": 6.8, "odd planes": 5.0}
BACKWARD_RATES = {"even planes": 5.6, "odd planes": 3.2, "channels last": 4.2}
LEAST_BYTES = 2**26  # Below this, launches count for more than those rates.


def forwards(problem: Problem, device: Device, measures: bool) -> Iterator[Option]:
    """In NCHW the results pass through shared memory, which can cost more than fusing saves."""
    if problem.pointwise > FORWARD_LIMIT[problem.channels_last]:
        return
    options = problem.options
    moved = _bytes(problem, 1, 2, 1 + 3 * options.residual + 2 * bool(options.activation))
    most = math.inf
    if not problem.channels_last and moved >= LEAST_BYTES:
        most = moved / FORWARD_RATES[_layout(problem)] / device.processors
        if measures:  # Its tile may be smaller, so its rival is the best forward and another pass.
            plain = forwards(problem, device._replace(register_margin=0), False)
            most = min((cost for cost, _ in plain), default=most)
            most += _bytes(problem, 0, 0, 1) / FORWARD_RATES["even planes"] / device.processors
    # With fewer outputs, several blocks share a processor and overlap each other's steps.
    for overlaps in (False, True) if problem.pointwise > fused.GROUP_OUTPUTS else (False,):
        found = fused.options(problem, device, measures, overlaps)
        yield from (option for option in found if option[0] < most)


def backwards(problem: Problem, needs_input: bool, device: Device) -> Iterator[Option]:
    """Past the limit, only those that beat the depthwise step, two products and its backward."""
    most = math.inf
    if problem.pointwise > BACKWARD_LIMIT[problem.channels_last]:
        moved = _bytes(problem, 2 + needs_input, 4, 2)
        if moved < LEAST_BYTES:
            return
        most = moved / BACKWARD_RATES[_layout(problem)] / device.processors
    found = fused_backward.options(problem, needs_input, device)
    yield from (option for option in found if option[0] < most)


def _bytes(problem: Problem, *passes: int) -> int:
    """Of so many passes over the input, the intermediate and the output."""
    shapes = problem.input_shape, problem.depthwise.output_shape, problem.output_shape
    elements = sum(count * math.prod(shape) for count, shape in zip(passes, shapes, strict=True))
    return elements * problem.dtype.itemsize


def _layout(problem: Problem) -> str:
    if problem.channels_last:
        return "channels last"
    return "odd planes" if problem.height.out * problem.width.out % 2 else "even planes"
