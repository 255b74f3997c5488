"""The layers to time, and the cases that they expand to."""

import json
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import chain, product, zip_longest

import torch

from fastdw.bench.samples import DTYPES, LAYOUTS, make_problem
from fastdw.problem import Problem

PASSES = ("forward", "train")
CPU_BATCH_DIVISOR = 16
GPU_ONLY_GROUP = "kernelbench"


@dataclass(frozen=True)
class Layer:
    """An entry of `data/layers.json`. Only a few entries fix their dtype and layout."""

    group: str
    model: str
    n: int
    c: int
    size: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    multiplier: int
    bias: bool
    pointwise: int = 0
    dtype: str | None = None
    layout: str | None = None
    published_h100_ms: float | None = None

    def problem(self) -> Problem:
        return make_problem(
            (self.n, self.c, *self.size),
            self.kernel,
            self.stride,
            self.padding,
            self.dilation,
            self.multiplier,
            self.pointwise,
        )

    @property
    def label(self) -> str:
        """Such as `8x96x56x56 k3 s2 >24`. It names padding only where that is not centred."""
        centred = centred_padding(self.kernel, self.dilation)
        optional = (
            (f"s{_axes(self.stride)}", max(self.stride) > 1),
            (f"p{_axes(self.padding)}", list(self.padding) != centred),
            (f"d{_axes(self.dilation)}", max(self.dilation) > 1),
            (f"m{self.multiplier}", self.multiplier > 1),
            (f">{self.pointwise}", self.pointwise > 0),
            ("+b", self.bias),
        )
        shape = "x".join(map(str, (self.n, self.c, *self.size)))
        return " ".join([shape, f"k{_axes(self.kernel)}", *(t for t, shown in optional if shown)])


@dataclass(frozen=True)
class Case:
    """One row of the benchmark."""

    layer: Layer
    dtype: str
    layout: str
    mode: str  # One of PASSES.

    def problem(self, device: torch.device) -> Problem:
        return self.layer.problem()._replace(
            device=device, dtype=DTYPES[self.dtype], channels_last=self.layout == "channels_last"
        )

    @property
    def name(self) -> str:
        """Identifies the case."""
        layer = self.layer
        return f"{layer.group} {layer.model} {layer.label} {self.dtype} {self.layout} {self.mode}"


def centred_padding(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [step * (taps // 2) for taps, step in zip(kernel, dilation, strict=True)]


@cache
def all_layers() -> tuple[Layer, ...]:
    entries = json.loads(files("fastdw").joinpath("data/layers.json").read_text())
    return tuple(Layer(**entry) for entry in entries)


def layers_for(device: torch.device) -> list[Layer]:
    """The suite at the sizes that suit the device."""
    return [
        sized_for(layer, device)
        for layer in all_layers()
        if device.type == "cuda" or layer.group != GPU_ONLY_GROUP
    ]


def sized_for(layer: Layer, device: torch.device) -> Layer:
    return (
        layer if device.type == "cuda" else replace(layer, n=max(1, layer.n // CPU_BATCH_DIVISOR))
    )


def one_per_group(layers: Iterable[Layer]) -> list[Layer]:
    """From each group a layer that is quick to time but not its least: the lower quartile."""

    def work(layer: Layer) -> int:
        problem = layer.problem()
        pixels = problem.batch * problem.height.out * problem.width.out
        return pixels * problem.depthwise_channels * (problem.taps + problem.pointwise)

    return [sorted(group, key=work)[(len(group) - 1) // 4] for group in _groups(layers)]


def expand(
    layers: Iterable[Layer],
    device: torch.device,
    dtypes: Sequence[str] = (),
    layouts: Sequence[str] = LAYOUTS,
    passes: Sequence[str] = PASSES,
) -> list[Case]:
    """The layers' cases. Groups take turns, each shuffled, so any first part is a fair sample."""
    shuffled = [random.Random(0).sample(group, len(group)) for group in _groups(layers)]
    cases = []
    for layer in filter(None, chain.from_iterable(zip_longest(*shuffled))):
        fixed = [name for name in DTYPES if str(DTYPES[name]) == f"torch.{layer.dtype}"]
        for dtype, layout, mode in product(
            dtypes or fixed or [usual_dtype(device)], layouts, passes
        ):
            if dtype in (fixed or DTYPES) and layer.layout in (None, layout):
                cases.append(Case(layer, dtype, layout, mode))
    return list({case.name: case for case in cases}.values())


def usual_dtype(device: torch.device) -> str:
    """Torch's 16-bit convolutions take seconds a call on CPUs with no instructions for them."""
    if device.type == "cpu":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _groups(layers: Iterable[Layer]) -> list[list[Layer]]:
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(layer.group, []).append(layer)
    return list(groups.values())


def _axes(values: Sequence[int]) -> str:
    return str(values[0]) if len(set(values)) == 1 else "x".join(map(str, values))
