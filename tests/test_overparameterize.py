"""`overparameterize` keeps a model's eval-mode function, and `fold` goes back."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from networks import assert_same, distance, is_plain, notes, unsettled
from torch import nn

import fastdw
from fastdw import accelerate, fold, overparameterize
from fastdw.models import nin, xception
from fastdw.nn import ACBlock

X = torch.randn(4, 4, 12, 11, generator=torch.Generator().manual_seed(0))
KINDS = {"do": fastdw.nn.DOConv2d, "acb": ACBlock}
methods = pytest.mark.parametrize("method", KINDS)


def network():
    twice = nn.Conv2d(8, 8, 3, padding=1, groups=2)
    return unsettled(
        nn.Sequential(
            *(nn.Conv2d(4, 8, (3, 5), 2, 2), nn.BatchNorm2d(8), nn.ReLU()),
            nn.Conv2d(8, 8, 3, padding="same", dilation=2, groups=8, padding_mode="circular"),
            *(nn.Conv2d(8, 8, 1), twice, nn.SiLU(), twice, fastdw.nn.SeparableConv2d(8, 6, 3)),
        )
    )


def train(model, input, steps=2):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        model(input).sub(1).square().mean().backward()
        optimizer.step()
    return model.eval()


@methods
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("accelerated", ["before", "after", "never"])
def test_there_and_back(method, accelerated):
    plain = network()
    model = copy.deepcopy(plain)
    model = accelerate(model) if accelerated == "before" else model
    assert overparameterize(model, method) is model
    model = accelerate(model) if accelerated == "after" else model
    assert [i for i, layer in enumerate(model) if type(layer) is KINDS[method]] == [0, 3, 5, 7]
    assert model[5] is model[7] and type(model[8].depthwise) is KINDS[method]
    assert distance(model.eval()(X), plain.eval()(X)) < 1e-5
    keys = [*model.state_dict()]
    assert [*overparameterize(model, method).state_dict()] == keys

    train(model, X)
    extra = model[3].D if method == "do" else model[3].ver_bn.weight
    assert extra.abs().sum() > 0
    before = copy.deepcopy(model.state_dict())
    folded = fold(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert is_plain(folded) and folded[5] is folded[7] and not folded[0].training
    assert distance(folded(X), model(X)) < 1e-5
    assert all(key.endswith("bias") for key in folded.state_dict().keys() ^ plain.state_dict())
    torch.testing.assert_close(fold(folded).state_dict(), folded.state_dict(), rtol=0, atol=0)


def test_the_parts_of_a_block_are_left_to_it():
    model = accelerate(nn.Sequential(ACBlock(4, 4, 3, groups=4), nn.BatchNorm2d(4)))
    assert type(model[0].square_conv) is nn.Conv2d
    assert notes(model, X)["0.square_conv"][0].startswith("cpu:")


def test_a_block_starts_from_the_statistics_of_the_batchnorm_after_it():
    plain = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8))
    torch.optim.swa_utils.update_bn([X * 0.1], plain)
    model = overparameterize(copy.deepcopy(plain), "acb")
    assert distance(model.train()(X * 0.1), plain.train()(X * 0.1)) < 1e-3
    assert distance(model.eval()(X * 0.1), plain.eval()(X * 0.1)) < 1e-2


@methods
def test_a_bare_frozen_layer(method):
    conv = nn.Conv2d(4, 4, 3, dtype=torch.float64).requires_grad_(False).eval()
    expected = conv(X.double())
    assert overparameterize(conv, method) is conv and type(conv) is KINDS[method]
    conv.register_forward_hook(lambda *arguments: arguments[2] + 1)
    for model in (conv, fold(conv)):
        assert not any(each.requires_grad for each in model.parameters())
        torch.testing.assert_close(model(X.double()), expected + 1)


class Special(nn.Conv2d):
    pass


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.strip = nn.Conv2d(4, 4, 2), nn.Conv2d(4, 4, (1, 3))
        self.tied, self.twin, self.read, self.hooked = (nn.Conv2d(4, 4, 3, 1, 1) for _ in range(4))
        self.twin.weight = self.tied.weight
        self.hooked.register_forward_hook(lambda layer, _, output: output * layer.weight.sum())
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3))
        self.special, self.line = Special(4, 4, 3), nn.Conv1d(4, 4, 3)

    def forward(self, x):
        x = F.conv2d(x, self.read.weight, padding=1)
        for layer in self.children():
            x = layer(x.flatten(2) if layer is self.line else x)
        return x


@methods
def test_it_says_what_it_left_alone(method):
    model = Awkward().eval()
    expected = model(X)
    with pytest.warns(UserWarning) as caught:
        overparameterize(model, method)
    (message,) = (str(each.message) for each in caught)
    reasons = ["tied to another layer's: tied, twin", "layer's type: hooked", "type: normed"]
    reasons += ["Special is not a plain Conv1d or Conv2d: special"]
    only_blocks = ["odd kernel: even", "two axes: strip, line", "has neither: read"]
    assert all(reason in message for reason in reasons)
    assert [reason in message for reason in only_blocks] == [method == "acb"] * 3
    assert isinstance(model.line, fastdw.nn.DOConv1d) == (method == "do")
    assert distance(model(X), expected) < 1e-5
    assert distance(fold(model)(X), expected) < 1e-5


def test_an_unknown_method():
    with pytest.raises(fastdw.ArgumentError, match="'do' or 'acb'"):
        overparameterize(network(), "acnet")


@methods
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [lambda: xception(5, small=True, width=0.02, middle_blocks=1), lambda: nin(separable=True)],
    ids=["xception", "nin"],
)
def test_our_networks(make, method):
    model, input = make().eval(), torch.randn(4, 3, 16, 16)
    expected = model(input)
    assert distance(overparameterize(model, method)(input), expected) < 1e-5
    folded = fold(train(model, input, 1))
    assert all(is_plain(each) for each in folded.modules() if not [*each.children()])
    assert distance(folded(input), model(input)) < 1e-5


class Linked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(fastdw.nn.ConvBNAct2d(4, 4, 3, padding=1, activation="silu"))
        self.second = fastdw.nn.ConvBNAct2d(4, 4, 3, 1, 1, separable=True, input_activation="gelu")

    def forward(self, x):
        return self.second(self.second(self.first(x), residual=x))


def test_conv_bn_act_folds_to_torchs_layers():
    model = unsettled(Linked())
    folded = fold(model)
    assert is_plain(folded) and type(folded.first[0]) is nn.Sequential
    assert [*folded.state_dict()] == [*model.state_dict()]
    for plain in (fold(folded), pickle.loads(pickle.dumps(folded)), folded):
        assert_same(copy.deepcopy(model), plain, X)
