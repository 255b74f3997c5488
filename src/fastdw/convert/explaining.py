"""Runs a model once and reports which kernel each layer gets."""

import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdw import dispatch
from fastdw.convert import classes, kinds, runner
from fastdw.convert.accelerating import CONVOLUTIONS, check_model, is_depthwise
from fastdw.convert.folding import copied
from fastdw.convert.pointwise import Pointwise
from fastdw.errors import BackendError
from fastdw.nn import DOConv1d, DOConv2d
from fastdw.norm.call import Call as NormCall
from fastdw.norm.functional import is_patched, is_unhooked
from fastdw.norm.series.call import Series

_NORM = nn.modules.batchnorm._BatchNorm


class Row(NamedTuple):
    layer: str
    kind: str
    kernel: str  # Such as "cuda:tiled"; "torch" if it is none of fastdw's, "" if it did not run.
    note: str  # What it is fused with, or why it has no kernel.


class Explanation(str):
    """A table to print. `rows` holds the same for programs."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def explain(model: nn.Module, example_input: Any) -> Explanation:
    """For each convolution and BatchNorm, the kernel that runs, or why none of fastdw's does.

    A copy of the model runs once, in its present mode and under the caller's autocast and
    gradient mode. `example_input` is its argument, or a tuple of them.
    """
    check_model(model)
    model = copied(model)
    watcher = _Watcher()
    devices = {each.device.index for each in model.parameters() if each.is_cuda}
    previous = sys.getprofile()
    with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
        arguments = example_input if isinstance(example_input, tuple) else (example_input,)
        arguments = tuple(each.clone() if isinstance(each, Tensor) else each for each in arguments)
        sys.setprofile(watcher)  # Hooks would switch off the fusion that is to be seen.
        try:
            model(*arguments)
        finally:
            sys.setprofile(previous)
    names = {module: name or "(model)" for name, module in model.named_modules()}
    return _table([*watcher.rows(names)])


@dataclass
class _Group:
    """Steps that ran together, and the kernels that they, and not their children, launched."""

    steps: list[Any]
    calls: list[Any] = field(default_factory=list)


class _Watcher:
    def __init__(self) -> None:
        self._open: list[_Group] = []
        self._done: list[_Group] = []

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if code is nn.Module._call_impl.__code__ or code is runner.advance.__code__:
            if event == "call":
                self._open.append(_Group([]))
            elif event == "return":
                group, first = self._open.pop(), frame.f_locals[code.co_varnames[0]]
                if isinstance(first, nn.Module):
                    group.steps = [first]
                elif result is not None:
                    group.steps = first[frame.f_locals[code.co_varnames[1]] : result[1]]
                self._done.append(group)
        elif event == "call" and code.co_name in ("forward", "forward_keeping") and self._open:
            call = frame.f_locals.get("self")
            if isinstance(call, (dispatch.Call, NormCall, Pointwise, Series)):
                self._open[-1].calls.append(call)

    def rows(self, names: dict[nn.Module, str]) -> list[Row]:
        ran = {step for group in self._done for step in group.steps}
        found: dict[nn.Module, Row] = {}
        for group in self._done:
            layers = [step for step in group.steps if isinstance(step, nn.Module)]
            if len(layers) == 1 and group.calls:  # It may have run its children's weights itself.
                layers += [m for m in layers[0].modules() if m not in ran and _is_listed(m)]
            for layer in layers:
                listed = _is_listed(layer) or (group.calls and not any(map(_is_listed, layers)))
                if listed and layer in names and layer not in found:
                    found[layer] = _row(layer, group, names)
        return [
            found.get(layer) or Row(name, _kind(layer), "", "not called")
            for layer, name in names.items()
            if layer in found or _is_listed(layer)
        ]


def _is_listed(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.modules.conv._ConvNd, DOConv1d, DOConv2d, _NORM))


def _row(layer: nn.Module, group: _Group, names: dict[nn.Module, str]) -> Row:
    if not group.calls:
        return Row(names[layer], _kind(layer), "torch", _why_torch(layer))
    kernel = " ".join(dict.fromkeys(map(_kernel, group.calls)))
    leader = next(filter(_is_listed_step, group.steps), group.steps[0])
    if kernel == "torch":
        note = _why_refused(group.calls[0])
    elif layer is not leader:
        note = f"in {names.get(leader, type(leader).__name__)}"
    else:
        others = [_short_name(step) for step in group.steps if step is not layer]
        note = f"with {', '.join(others)}" if others else ""
    return Row(names[layer], _kind(layer), kernel, note)


def _is_listed_step(step: Any) -> bool:
    return isinstance(step, nn.Module) and _is_listed(step)


def _short_name(step: Any) -> str:
    if isinstance(step, str):
        return "residual" if step in kinds.JOINS else step.rstrip("_")
    return "BatchNorm" if isinstance(step, _NORM) else _kind(step)


def _kernel(call: Any) -> str:
    if isinstance(call, Pointwise):
        return call.plan.name
    if isinstance(call, Series):
        names = [stage.link.plan.name for stage in call.stages if stage.link]
        return " ".join(dict.fromkeys([*names, _kernel(call.stages[-1].norm)]))
    if isinstance(call, dispatch.Call):
        name = call.plan().name
        return name if ":" in name else "torch"
    return f"{call.norm.device.type}:norm" if call.has_kernels else "torch"


def _kind(layer: Any) -> str:
    if not isinstance(layer, nn.modules.conv._ConvNd) or layer.transposed:
        return type(layer).__name__
    form = "depthwise" if is_depthwise(layer) else "dense" if layer.groups == 1 else "grouped"
    return f"{form} {'x'.join(map(str, layer.kernel_size))}"


def _why_refused(call: Any) -> str:
    if dispatch.forced_backend() == "torch":
        return "the torch backend is forced"
    reasons = {}
    if isinstance(call, dispatch.Call):
        for name in dispatch.usual_backends(call.problem.device):
            try:
                dispatch.BACKENDS[name].plan(call.problem, forced=False)
            except BackendError as error:
                reasons[name] = str(error)
    elif "triton" in (dispatch.forced_backend(), *dispatch.usual_backends(call.norm.device)):
        return "the triton backend has no BatchNorm kernels"
    if len(reasons) > 1:
        return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return next(iter(reasons.values()), "no kernel for this device or dtype")


def _why_torch(layer: nn.Module) -> str:
    cls = classes.class_of(layer)
    if isinstance(layer, _NORM):
        if kinds.class_kind(cls) is None:
            return f"{cls.__name__} is not a plain BatchNorm"
        if not is_unhooked(layer):
            return "it has hooks or a replaced forward"
        return "no accelerated chain holds it, or its input is of a kind that torch keeps"
    if isinstance(layer, (DOConv1d, DOConv2d)):
        return "fastdw composes the weight, and torch convolves"
    if not isinstance(layer, CONVOLUTIONS):
        return "only 1-D and 2-D convolutions have kernels"
    if not is_depthwise(layer):
        return "not depthwise"
    if is_patched(layer):
        return "its forward has been replaced"
    if classes.original(cls) is not cls:
        return "its input or weight is of a kind that torch keeps"
    if classes.faster(cls) is None:
        return f"{cls.__name__} has a forward of its own"
    return "the model has not been through fastdw.accelerate"


def _table(rows: list[Row]) -> Explanation:
    cells = [("Layer", "Kind", "Kernel", "Note"), *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    ours = sum(row.kernel not in ("torch", "") for row in rows)
    table = Explanation("\n".join([*lines, f"{ours} of {len(rows)} layers run on fastdw"]))
    table.rows = rows
    return table
