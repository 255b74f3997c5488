"""What the CUDA kernels do in the launch that they make anyway."""

import pytest
import torch
from support import assert_matches_oracle, torch_depthwise

import fastdw
from fastdw.backends.measuring import measured, request
from fastdw.bench.samples import make_problem, public_function, random_sample
from fastdw.problem import Options

layouts = pytest.mark.parametrize("channels_last", [False, True])


@layouts
@pytest.mark.parametrize("autocast", [False, True])
def test_a_depthwise_do_conv_is_one_launch(cuda_device, launches, channels_last, autocast):
    input = torch.randn(2, 9, 11, 12, device=cuda_device).movedim(-1, 1)
    input = input if channels_last else input.contiguous()
    W, D = (
        torch.randn(24, 1, 12, device=cuda_device),
        torch.randn(12, 9, 12, device=cuda_device) / 8,
    )
    with torch.autocast(cuda_device.type, torch.float16, autocast):
        output = fastdw.do_conv(input, W, D, 3, padding=1, groups=12)
    assert [name for name, *_ in launches] == ["tiled_pass"]
    weight = torch.ops.fastdw.do_compose(W, D, 12).view(24, 1, 3, 3)
    expected = torch_depthwise(input.double(), weight.double(), padding=1)
    assert (output - expected).abs().max() < (2e-2 if autocast else 1e-5)


@layouts
def test_a_whole_separable_block_is_one_launch(cuda_device, launches, channels_last):
    options = Options("relu", True, "silu", True, "relu6")
    problem = make_problem(
        (2, 20, 9, 11), 3, 1, 1, 1, 1, 26,
        dtype=torch.float16, channels_last=channels_last, device=cuda_device, options=options,
    )  # fmt: skip
    sample = random_sample(problem)
    public_function(problem, sample)(sample.input)
    assert [name for name, *_ in launches] == ["separable_forward"]
    assert_matches_oracle(problem, sample)


@layouts
@pytest.mark.parametrize(("first", "in_place"), [(20, True), (21, False)])
def test_a_slice_of_channels_is_read_where_it_lies(
    cuda_device, launches, channels_last, first, in_place
):
    problem = make_problem(
        (3, 12, 14, 14), (1, 11), 1, (0, 5),
        dtype=torch.bfloat16, channels_last=channels_last, device=cuda_device,
    )  # fmt: skip
    wide = random_sample(problem._replace(channels=48)).input.detach()
    wide[:, :first] = wide[:, first + 12 :] = torch.nan
    input = wide[:, first : first + 12].requires_grad_()
    assert_matches_oracle(problem, random_sample(problem)._replace(input=input))
    forward, backward = launches[0][1], launches[1][2]
    assert [each.data_ptr() == input.data_ptr() for each in (forward, backward)] == [in_place] * 2


@layouts
@pytest.mark.parametrize(
    ("geometry", "dtype"),
    [(((5, 22, 17, 30), 3, 1, 1), torch.float32), (((3, 6, 70, 61), 5, 2, 2, 1, 2), torch.float16)],
)
def test_the_forward_takes_the_statistics_of_its_output(
    cuda_device, channels_last, geometry, dtype
):
    problem = make_problem(*geometry, dtype=dtype, channels_last=channels_last, device=cuda_device)
    sample = random_sample(problem)
    sample.bias.data += 1000
    output, moments = measured(lambda: public_function(problem, sample)(sample.input))
    assert_are_moments(moments, output)


@pytest.mark.parametrize(
    ("geometry", "dtype", "channels_last", "options"),
    [
        (((3, 22, 17, 30), 3, 1, 1, 1, 1, 42), torch.float32, True, Options()),
        (((3, 24, 15, 21), 3, 2, 1, 1, 1, 23), torch.float16, False, Options(residual=True)),
        (((1, 24, 11, 19), 3, 1, 1, 1, 1, 248), torch.float16, True, Options(activation="relu")),
    ],
)
def test_the_separable_forward_takes_them_too(
    cuda_device, launches, geometry, dtype, channels_last, options
):
    problem = make_problem(
        *geometry, dtype=dtype, channels_last=channels_last, device=cuda_device, options=options
    )
    sample = random_sample(problem)
    with torch.no_grad():
        sample.bias.data += 1000 * public_function(problem, sample)(sample.input).std()
        output, moments = measured(lambda: public_function(problem, sample)(sample.input))
        assert torch.equal(output, public_function(problem, sample)(sample.input))
    assert {name for name, *_ in launches} == {"separable_forward"}
    assert_are_moments(moments, output)


def test_the_intermediate_of_two_steps_is_not_measured(cuda_device):
    problem = make_problem((2, 22, 9, 9), 3, 1, 1, pointwise=300, device=cuda_device)
    sample = random_sample(problem)

    def convolve():
        output = public_function(problem, sample)(sample.input)
        assert (request.is_open, request.answer) == (True, None)
        return output

    assert measured(convolve)[1] is None


def assert_are_moments(moments, output):
    count, mean, squares = moments.double().unbind(-1)
    variance, truth = torch.var_mean(output.double(), (0, 2, 3), correction=0)
    assert count.sum(1).tolist() == [output[:, 0].numel()] * output.shape[1]
    torch.testing.assert_close((count * mean).sum(1) / count.sum(1), truth, rtol=3e-7, atol=0)
    spread = (squares + count * (mean - truth[:, None]) ** 2).sum(1) / count.sum(1)
    torch.testing.assert_close(spread, variance, rtol=1e-4, atol=0)


def test_statistics_are_dropped_once_the_output_has_changed(cuda_device):
    problem = make_problem((5, 22, 17, 30), 3, 1, 1, device=cuda_device)
    sample = random_sample(problem)
    assert measured(lambda: public_function(problem, sample)(sample.input).relu_())[1] is None


def test_conv_bn_act_needs_no_statistics_pass(cuda_device, launches):
    input, weight = (
        torch.randn(4, 6, 9, 9, device=cuda_device),
        torch.randn(6, 1, 3, 3, device=cuda_device),
    )
    ours, theirs = (torch.nn.BatchNorm2d(6, device=cuda_device) for _ in range(2))
    output = fastdw.conv_bn_act(input, weight, ours, activation="relu")
    assert [name for name, *_ in launches] == ["tiled_pass", "finish_moments", "norm_forward"]
    torch.testing.assert_close(output, theirs(torch_depthwise(input, weight)).relu())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
