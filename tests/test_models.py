"""Xception and Network in Network."""

import pytest
import torch
import torch.nn.functional as F
from networks import MODES, assert_same, distance, is_plain, notes, outcome, smoothed, unsettled
from torch import nn

import fastdw
from fastdw import fold
from fastdw.models import nin, xception
from fastdw.nn import MLPConv2d


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_parameter_counts():
    assert count(xception(device="meta")) == 22_855_952
    assert count(nin(device="meta")) == 966_986
    assert count(nin(separable=True, device="meta")) == 233_834


def test_xception_is_timms():
    timm = pytest.importorskip("timm")
    theirs = unsettled(timm.create_model("legacy_xception"))
    ours = xception(device="meta").to_empty(device="cpu")
    ours.load_state_dict(theirs.state_dict())
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    input = torch.randn(2, 3, 71, 71)
    assert_same(theirs, ours, input, 2e-5, ["infer", "calibrate"])
    assert_same(smoothed(theirs), smoothed(ours), input, modes=["train"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"residuals": False},
        {"intermediate_activation": "relu"},
        {"intermediate_activation": "elu", "pointwise_first": True},
        {"group_size": 4},
    ],
    ids=str,
)
def test_small_xception_and_its_variations(options):
    model = unsettled(xception(10, in_channels=1, small=True, width=0.05, **options))
    layer = model.block2.rep[1]
    order = ["conv1", "act", "pointwise"][:: -1 if options.get("pointwise_first") else 1]
    names = [name for name in order if name != "act" or "intermediate_activation" in options]
    assert [name for name, _ in layer.named_children()] == names
    assert layer.conv1.weight.shape[1] == options.get("group_size", 1)
    assert (model.block2.skip is None) == ("residuals" in options)
    plain, batches = fold(model), torch.randn(6, 4, 1, 28, 28)
    assert_same(plain, model, batches[0], modes=["infer", "calibrate"])
    # Rounding flips a ReLU in some batches, but a fault shows in all.
    for mode in ("train", "frozen"):
        pairs = ([outcome(m, x, *MODES[mode]) for m in (model, plain)] for x in batches)
        assert any(all(distance(a[part], b[part]) < 1e-4 for part in b) for a, b in pairs), mode


def test_xception_compiles_as_one_graph():
    model = xception(10, small=True, width=0.02, middle_blocks=1).eval()
    input, graphs = torch.randn(2, 3, 16, 16), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        assert distance(compiled(input), fold(model)(input)) < 1e-5
    (graph,) = graphs
    assert sum("separable_conv" in str(node.target) for node in graph.graph.nodes) == 13


def test_xception_fuses_its_units():
    found = notes(xception(small=True), torch.randn(2, 3, 32, 32))
    unit = "dense 1x1, BatchNorm"
    assert found["block4.rep.1.conv1"][1] == (
        f"with LeadingReLU, {unit}, {f'ReLU, depthwise 3x3, {unit}, ' * 2}residual"
    )
    assert found["block4.rep.8"] == ("cpu:separable cpu:norm", "in block4.rep.1.conv1")


@pytest.mark.parametrize("separable", [False, True])
def test_nin_averages_its_class_maps(separable):
    model, input = nin(7, separable=separable).eval(), torch.randn(2, 3, 32, 32)
    maps = model.class_maps(input)
    assert maps.shape == (2, 7, 8, 8)
    torch.testing.assert_close(model(input), maps.mean((2, 3)))
    plain = fold(model)
    assert is_plain(plain.features) and [*plain.state_dict()] == [*model.state_dict()]
    torch.testing.assert_close(plain.class_maps(input), maps)


def test_mlpconv_is_a_perceptron_on_each_patch():
    layer, input = MLPConv2d(3, (5, 6, 4), 3, padding=1), torch.randn(2, 3, 6, 6)
    value = F.unfold(input, 3, padding=1).mT
    for conv in layer[::2]:
        value = F.linear(value, conv.weight.flatten(1), conv.bias).relu()
    torch.testing.assert_close(layer(input), value.mT.reshape(2, 4, 6, 6))
    assert [type(each) for each in MLPConv2d(3, 8, 3)] == [nn.Conv2d, nn.ReLU] * 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLPConv2d(3, (), 3), "at least one"),
        (lambda: MLPConv2d(3, (4, 0), 3), "positive int"),
        (lambda: nin(0), "num_classes is 0"),
        (lambda: xception(width=0), "width is 0"),
        (lambda: xception(middle_blocks=1.5), "middle_blocks is 1.5"),
        (lambda: xception(small=True, group_size=3), "must divide"),
        (lambda: xception(intermediate_activation="tanh"), "relu, elu"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(fastdw.ArgumentError, match=message):
        make()
