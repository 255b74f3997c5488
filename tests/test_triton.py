"""The Triton backend: each kernel's own corners, its compiled code, and its place in dispatch."""

import copy
import json
from itertools import islice

import pytest
import torch
from support import DTYPES, HAS_TRITON, TESTS, assert_matches_oracle, run_python
from torch import nn

import fastdw
from fastdw import dispatch, oracle
from fastdw.backends import cuda, triton
from fastdw.backends.triton import patches, stencil
from fastdw.backends.triton.launch import Gpu, Usage
from fastdw.backends.triton.patches import Pass
from fastdw.bench.samples import forward_backward, make_problem, public_function, random_sample
from fastdw.convert import explaining
from fastdw.errors import BackendError, BackendMissingError
from fastdw.norm.plan import choose
from fastdw.problem import Factors, Options

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
on_triton = pytest.mark.parametrize(
    "device", ["interpreter", pytest.param("triton-gpu", marks=pytest.mark.gpu)], indirect=True
)

# The plan, dtype, channels_last, and the arguments of `make_problem`.
CASES = {
    "16-byte rows": ("stencil", "bf16", False, (1, 2, 9, 256), 3, 1, 1),
    "a pass for each gradient": ("stencil", "bf16", False, (1, 2, 4, 16), 7, 1, 3),
    "tall, so in chunks": ("stencil", "fp32", True, (1, 4, 50, 2), 3, 1, 1),
    "several tiles": ("stencil", "fp16", True, (33, 72, 2, 3), 3, 1, 1),
    "1-D, walked along": ("stencil", "bf16", True, (2, 8, 301), 5, 1, "causal", 2),
    "1-D, unaligned stores": ("stencil", "fp16", False, (3, 2, 64), 4, 1, 3, 1, 2),
    "more rows kept than loaded": ("stencil", "fp16", True, (1, 16, 40, 5), (9, 2), 1, (4, 1)),
    "multiplier 8": ("stencil", "fp32", True, (2, 12, 5, 6), 3, 1, 1, 1, 8, 0, Options("silu")),
    "multiplier 2": ("stencil", "bf16", True, (2, 3, 7, 6), 3, 2, 1, 1, 2),
    "multiplier 4": ("stencil", "fp32", False, (2, 3, 5, 8), 3, 1, 1, 1, 4, 0, Options("gelu")),
    "stride and dilation": ("stencil", "fp32", False, (2, 2, 9, 12), (2, 3), (3, 2), (1, 2), 2),
    "stride over the span": ("stencil", "fp16", False, (2, 2, 9, 16), (1, 2), (2, 4)),
    "full padding": ("stencil", "fp32", True, (2, 4, 4, 5), 3, 1, ((4, 7), (3, 0)), (2, 3)),
    "both activations": (
        *("stencil", "bf16", False, (2, 4, 6, 8), 3, 2, 1, 1, 1, 0),
        Options("hardswish", activation="gelu"),
    ),
    "composed in the kernel": (
        *("stencil", "bf16", True, (2, 4, 5, 5), 3, 1, 1, 1, 2, 0),
        Options(activation="silu", D=Factors((3, 3), 18, True)),
    ),
    "one tile of columns": ("banded", "bf16", False, (3, 2, 9, 18), (5, 13), 1, ((1, 3), (6, 2))),
    "rows that see only padding": ("banded", "fp16", False, (2, 1, 3, 8), (9, 7), 1, (4, 3)),
    "wide": ("banded", "fp16", False, (1, 1, 5, 72), (4, 13), 1, (2, 6)),
    "dilated": ("banded", "bf16", True, (2, 2, 7, 11), (6, 9), 1, (5, 8), 2),
    "1-D, in chunks": ("banded", "bf16", True, (2, 2, 101), 70, 1, "causal"),
    "multiplier 3": ("general", "bf16", True, (2, 3, 6, 7), (2, 3), 2, (3, 1), 1, 3),
    "two blocks of channels": ("fused", "fp16", True, (2, 40, 11, 9), 3, 2, 1, 1, 1, 21),
    "every option": (
        *("fused", "bf16", True, (2, 8, 9, 9), 3, 1, 1, 1, 1, 16),
        Options("relu", True, "silu", True, "hardswish"),
    ),
    "too wide to fuse backward": ("fused", "bf16", True, (2, 8, 30), 4, 1, 2, 2, 1, 136),
}


def problem_for(name, device):
    _, dtype, channels_last, *arguments = CASES[name]
    return make_problem(*arguments, dtype=DTYPES[dtype], channels_last=channels_last, device=device)


@on_triton
@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle(device, name):
    problem = problem_for(name, device)
    assert dispatch.plan(problem).name == f"triton:{CASES[name][0]}"
    assert_matches_oracle(problem)


@on_triton
@pytest.mark.parametrize(
    "name", ["one tile of columns", "dilated", "stride and dilation", "two blocks of channels"]
)
def test_a_bad_input_reaches_only_its_windows(device, name):
    problem = problem_for(name, device)
    sample = random_sample(problem)
    with torch.no_grad():
        sample.input[0, 0, 0, 0] = sample.input[1, 0, -1, -1] = 0
        clean = [result.clone() for result in oracle.exact(problem, *sample)]
        sample.input[0, 0, 0, 0], sample.input[1, 0, -1, -1] = torch.inf, torch.nan
    results = forward_backward(public_function(problem, sample), sample)
    ones = [torch.ones_like(weight) for weight in sample.weights]
    mask = (~sample.input.isfinite()).double()
    reached = oracle.exact(problem, torch.ones_like(sample.grad_output), mask, ones, None)
    for i in (0, 2):  # The output, and the filter's gradient.
        good = reached[i] == 0
        assert torch.equal(results[i].isfinite(), good)
        torch.testing.assert_close(results[i][good].double(), clean[i][good], rtol=0.01, atol=0.05)


@on_triton
@pytest.mark.parametrize("name", ["multiplier 4", "dilated", "multiplier 3", "every option"])
def test_each_gradient_alone(device, name):
    problem = problem_for(name, device)
    sample = random_sample(problem)
    for i, wanted in enumerate(sample.leaves, 1):
        for leaf in sample.leaves:
            leaf.requires_grad_(leaf is wanted)
        output = public_function(problem, sample)(sample.input)
        results = [None] * (len(sample.leaves) + 1)
        (results[i],) = torch.autograd.grad(output, wanted, sample.grad_output)
        (ratio,) = oracle.error_ratios(problem, results, *sample).values()
        assert ratio <= 1, oracle.result_names(problem)[i]


@needs_triton
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_compiled_code(target):
    program = TESTS / "programs" / "triton_code.py"
    codes = json.loads(run_python(program, target, TRITON_INTERPRET=0))
    assert len({name.split()[0] for name in codes}) == 13
    assert not {name: code for name, code in codes.items() if code["spilled_bytes"]}
    products = ["banded.convolve", "banded.correlate", "separable.forward", "separable.backward"]
    for name in products:
        assert codes[name]["matrix_instructions"], name
    stencils = [name for name in codes if name.startswith("stencil")]
    assert len(stencils) == 4  # Both passes in both layouts.
    for name in [*products, *stencils, "transpose.transpose"]:
        assert codes[name]["load_bytes"] == 16, name


@needs_triton
def test_the_batch_and_the_length_are_not_compiled_in(monkeypatch):
    from fastdw.backends.triton import planner, runtime

    loaded = []
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime, "gpu", lambda _: Gpu(132))
    monkeypatch.setattr(runtime, "usage", lambda *_: Usage())
    monkeypatch.setattr(runtime, "load", lambda launch, _: loaded.append(launch))

    def binaries(batch, length):
        loaded.clear()
        for kernel, pointwise, last in [(4, 0, False), (4, 0, True), (3, 16, True), (63, 0, False)]:
            form = {"pointwise": pointwise, "dtype": torch.bfloat16, "channels_last": last}
            planner.plan(make_problem((batch, 64, length), kernel, **form), True).prepare()
        return [launch.code for launch in loaded]

    assert binaries(1, 72) == binaries(48, 4104)
    assert not any(launch.is_wide for launch in binaries(48, 4104))
    assert all(launch.is_wide for launch in binaries(2**13, 4104) if "stencil" in launch.kernel)


def test_large_nchw_filters_take_two_passes_to_keep_whole_vectors():
    def passes(width, kernel):
        problem = make_problem((8, 8, 56, width), kernel, 1, kernel // 2, dtype=torch.bfloat16)
        return [part[1:3] for part in patches.divided(problem, Pass(True, True, True))]

    assert passes(56, 7) == [(True, False), (False, True)]
    assert passes(28, 7) == passes(56, 3) == [(True, True)]


def test_layers_of_other_widths_share_a_stencil_kernel():
    def code(channels, last):
        problem = make_problem((8, channels, 28, 28), 3, 1, 1, channels_last=last)
        return stencil.launch(next(patches.ranked(problem, Pass())), Gpu(132)).code

    assert all(code(192, last) == code(576, last) for last in (False, True))


@pytest.mark.parametrize("channels_last", [False, True])
def test_one_tall_image_fills_the_gpu(channels_last):
    problem = make_problem((1, 1, 4_200_000, 1), (3, 1), channels_last=channels_last)
    launch = stencil.launch(next(patches.ranked(problem, Pass())), Gpu(132))
    *_, lanes, _, _ = launch.sizes
    assert launch.programs >= 132
    assert lanes > (launch.programs - 1) * launch.constants.tile


@needs_triton
def test_a_patch_that_spills_gives_way_to_a_smaller_one(monkeypatch):
    from fastdw.backends.triton import depthwise, runtime

    problem, loaded = make_problem((8, 64, 28, 28), 5, 1, 2, channels_last=True), []
    first, second = islice(patches.ranked(problem, Pass()), 2)
    spilling, fitting = (stencil.launch(patch, Gpu(132)).code for patch in (first, second))
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime, "gpu", lambda _: Gpu(132))
    monkeypatch.setattr(runtime, "usage", lambda launch, _: Usage(0, launch.code == spilling))
    monkeypatch.setattr(runtime, "load", lambda launch, _: loaded.append(launch.code))
    depthwise.Stencil(problem).prepare()
    assert second.registers < first.registers
    assert loaded[0] == fitting != spilling


def refusing(error):
    def refuse(*_, **__):
        raise error

    return refuse


@pytest.fixture
def on_amd(monkeypatch, fresh_plans):
    """A problem on a GPU that the cuda backend cannot use."""
    monkeypatch.setattr(cuda, "runtime_for", refusing(BackendError("it needs an NVIDIA GPU")))
    return make_problem((2, 8, 9, 9), 3)._replace(device=torch.device("cuda", 0))


def test_it_takes_the_gpus_that_the_cuda_backend_refuses(monkeypatch, on_amd, recwarn):
    monkeypatch.setattr(triton, "plan", lambda problem, forced: ("triton", forced))
    assert dispatch.plan(on_amd) == ("triton", False)
    assert not recwarn


def test_a_broken_installation_warns_whoever_takes_over(monkeypatch, on_amd):
    dispatch._warn_once.cache_clear()
    monkeypatch.setattr(triton, "plan", refusing(BackendMissingError("no Triton")))
    with pytest.warns(RuntimeWarning, match="torch's convolution .* triton kernels: no Triton"):
        assert dispatch.plan(on_amd).name == "torch"
    dispatch.clear_caches()
    monkeypatch.setattr(cuda, "runtime_for", refusing(BackendMissingError("no NVRTC")))
    monkeypatch.setattr(triton, "plan", lambda problem, forced: "triton")
    with pytest.warns(RuntimeWarning, match="its triton kernels .* cuda kernels: no NVRTC"):
        assert dispatch.plan(on_amd) == "triton"


def test_explain_gives_both_refusals(monkeypatch, on_amd):
    monkeypatch.setattr(triton, "plan", refusing(BackendError("it tiles nothing")))
    call = dispatch.Call(on_amd, [torch.empty(on_amd.input_shape)])
    assert explaining._why_refused(call) == "cuda: it needs an NVIDIA GPU; triton: it tiles nothing"


@pytest.mark.parametrize("forced", [None, "triton"])
def test_batchnorm_goes_to_torch_on_amd(on_amd, forced):
    with fastdw.backend(forced):
        assert choose(on_amd.device, {"cuda": lambda: cuda.runtime_for(on_amd.device)}) is None


@on_triton
def test_batchnorm_and_acnet_run_around_its_convolutions(device):
    layers = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), nn.BatchNorm2d(4), nn.ReLU()
    plain = nn.Sequential(*layers).to(device)
    fast = fastdw.accelerate(copy.deepcopy(plain))
    block = fastdw.nn.ACBlock(4, 4, 3, padding=1, groups=4, device=device)
    input = torch.randn(2, 4, 5, 5, device=device, requires_grad=True)

    def step(model):
        output = model(input)
        return output, torch.autograd.grad(output.square().sum(), [input, *model.parameters()])

    with fastdw.backend("torch"):
        expected = step(plain), step(block)
    torch.testing.assert_close((step(fast), step(block)), expected, rtol=1e-3, atol=1e-3)
    kernels = " ".join(row.kernel for row in fastdw.explain(fast, input.detach()).rows)
    assert "triton:stencil" in kernels
    assert ":norm" not in kernels


def test_it_leaves_what_the_cuda_backend_hands_to_torch(monkeypatch, fresh_plans):
    problem = make_problem((2, 8, 9, 9), 3)._replace(device=torch.device("cuda", 0))
    monkeypatch.setattr(triton, "plan", lambda problem, forced: "triton")
    monkeypatch.setattr(cuda, "runtime_for", lambda _: None)
    monkeypatch.setattr(cuda, "plan", refusing(BackendError("torch is faster")))
    assert dispatch.plan(problem).name == "torch"


def test_everything_else_works_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, fastdw
from fastdw import info
print([name for name in sys.modules if name.startswith("fastdw.backends.triton.")])
x, w = torch.randn(1, 4, 9), torch.randn(4, 1, 3)
torch.testing.assert_close(fastdw.conv1d(x, w, groups=4), torch.conv1d(x, w, groups=4))
print(dict(info.report())["triton backend"])
try:
    with fastdw.backend("triton"):
        fastdw.conv1d(x, w, groups=4)
except fastdw.BackendError as error:
    print(error)
"""
    imported, status, refusal = run_python("-c", program).splitlines()
    assert imported == "[]"
    assert status.startswith("not usable: Triton cannot be imported")
    assert refusal.startswith("the triton backend cannot run this call: Triton cannot be imported")
