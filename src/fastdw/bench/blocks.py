"""Rows that time a whole block of layers, against eager PyTorch and torch.compile.

A block is a `Layer` whose group is the name of its kind.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdw import dispatch
from fastdw.bench import block_modules, suite
from fastdw.bench.contenders import COMPILED, OURS, PLAIN, TORCH
from fastdw.bench.floor import Ceilings, work
from fastdw.bench.measure import compare, prepared_samples, timer_for
from fastdw.bench.results import Row
from fastdw.bench.samples import Forward, Sample
from fastdw.bench.suite import Case, Layer
from fastdw.problem import Problem

DEPTHWISE, SEPARABLE, DENSE = "depthwise", "separable", "dense"
DENSE_LAYERS = [
    Layer("", "resnet18", 128, c, (side, side), (3, 3), (1, 1), (1, 1), (1, 1), 1, False, c)
    for c, side in ((64, 56), (512, 7))
]


class Kind(NamedTuple):
    build: Callable[[Layer], block_modules.Modules]
    convolution: str
    usual: str = ""  # The start of the group or the model whose layers it is made around.

    @property
    def needs(self) -> str:
        pointwise = "without" if self.convolution == DEPTHWISE else "with"
        return f"a 2-D layer {pointwise} --pointwise"


KINDS = {
    "bn-act": Kind(block_modules.bn_act, DEPTHWISE, "3x3"),
    "xception-unit": Kind(block_modules.xception_unit, SEPARABLE, "legacy_xception"),
    "mobilenet-pair": Kind(block_modules.mobilenet_pair, SEPARABLE, "mobilenetv2"),
    "do-conv": Kind(block_modules.do_conv, DEPTHWISE, "3x3"),
    "do-conv-dense": Kind(block_modules.do_conv, DENSE),
    "acnet": Kind(block_modules.acnet, DEPTHWISE, "3x3"),
    "acnet-dense": Kind(block_modules.acnet, DENSE),
}


def holds(layer: Layer) -> bool:
    return layer.group in KINDS


def layers_of(
    name: str, layers: Sequence[Layer], device: torch.device, chosen: bool, by_model: bool
) -> list[Layer]:
    """The blocks of one kind. Unless the user has `chosen` the layers, it takes its usual ones."""
    kind = KINDS[name]
    if kind.convolution == DENSE and not chosen:
        layers = [] if by_model else [suite.sized_for(layer, device) for layer in DENSE_LAYERS]
    elif not chosen:
        layers = [
            layer
            for layer in layers
            if layer.group != suite.GPU_ONLY_GROUP
            and (layer.group == kind.usual or layer.model.startswith(kind.usual))
        ]
    return [
        replace(layer, group=name, bias=False)
        for layer in layers
        if len(layer.size) == 2 and bool(layer.pointwise) == (kind.convolution != DEPTHWISE)
    ]


def measure(
    case: Case,
    device: torch.device,
    ceilings: Ceilings,
    interface: str,
    seconds: float,
    compiles: bool,
) -> Row:
    problem, train = case.problem(device), case.mode == "train"
    passes, plan = work(problem, False, train), "torch"
    if KINDS[case.layer.group].convolution == DENSE:
        passes = [
            w._replace(depthwise=0, pointwise=w.depthwise * problem.pointwise) for w in passes
        ]
    else:
        plan = dispatch.plan(problem).name
    samples = prepared_samples(problem, False, passes)
    torch.compiler.reset()  # Dynamo stops compiling a module after a few shapes.
    timers, saved = {}, {}
    for name, module in contenders(case, problem, compiles, interface == "compiled").items():
        forward = under_autocast(module, problem)
        steps = [
            partial(_train, forward, [*module.parameters()], sample)
            if train
            else partial(forward, sample.input)
            for sample in samples
        ]
        timers[name] = timer_for(OURS if name == PLAIN else name, steps, device, train)
        saved[name] = saved_bytes(forward, module, samples[0].input) if train else 0
    timings, note = compare(timers, device, seconds)
    timings = {name: replace(timing, saved_bytes=saved[name]) for name, timing in timings.items()}
    moved = sum(one.bytes for one in passes)
    return Row(case, plan, moved, ceilings.floor(passes, case.dtype), timings, note)


def contenders(
    case: Case, problem: Problem, compiles_torch: bool, compiles_ours: bool
) -> dict[str, Any]:
    """Modules with fp32 parameters, in training mode for `train` and otherwise in eval mode."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        modules: dict[str, Any] = KINDS[case.layer.group].build(case.layer)
    layout = torch.channels_last if problem.channels_last else torch.contiguous_format
    for module in modules.values():
        module.to(problem.device, memory_format=layout).train(case.mode == "train")
    compile = partial(torch.compile, fullgraph=True, dynamic=False)
    if compiles_ours:
        modules |= {name: compile(modules[name]) for name in modules if name != TORCH}
    return modules | ({COMPILED: compile(modules[TORCH])} if compiles_torch else {})


def under_autocast(module: nn.Module, problem: Problem) -> Forward:
    """As a 16-bit model is trained. A cache of cast weights would not outlive a training step."""
    if problem.dtype == torch.float32:
        return module

    def forward(input: Tensor) -> Tensor:
        with torch.autocast(problem.device.type, problem.dtype, cache_enabled=False):
            return module(input)

    return forward


def saved_bytes(forward: Forward, module: nn.Module, input: Tensor) -> int:
    """The memory that autograd keeps alive, the input included and the module's own left out."""
    storages = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
        forward(input)
    own = {t.untyped_storage().data_ptr() for t in (*module.parameters(), *module.buffers())}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)


def _train(forward: Forward, parameters: Sequence[Tensor], sample: Sample) -> tuple[Tensor, ...]:
    output = forward(sample.input)
    grads = torch.autograd.grad(output, [sample.input, *parameters], sample.grad_output)
    return output.detach(), *grads
