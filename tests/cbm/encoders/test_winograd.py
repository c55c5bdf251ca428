import numpy as np
import pytest
import torch

from cbmtune.cbm.encoders import winograd
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.encoders.winograd import SmallMapConvolution
from cbmtune.cbm.training.optimiser import ParamGroup, create_optimiser

SHAPES = [(length, 1) for length in (1, 2, 3, 4, 7, 8, 14, 28)] + [(1, 2), (2, 2), (3, 2), (4, 2)]


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize(("length", "stride"), SHAPES)
def test_it_equals_the_library_through_a_training_step(length, stride, count):
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(5, 7, 3, stride, 1, bias=False)
    maps, found = torch.randn(count, 5, length, length, requires_grad=True), []
    for layer in (SmallMapConvolution(plain), plain):
        maps.grad, out = None, layer(maps)
        out.sin().mean().backward()
        found.append([out, maps.grad, layer.weight.grad, layer.weight])
        optimiser = create_optimiser([layer.weight], 1)
        optimiser.begin([ParamGroup(0.01, 1.0, 0, 1)], 0)
        optimiser.step(0)
    for ours, theirs in zip(*found, strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-5 * theirs.abs().max().item(), rtol=0)


@pytest.mark.parametrize(("length", "stride"), [(2, 1), (4, 1), (7, 1), (8, 1), (4, 2)])
def test_in_bfloat16_it_rounds_little_more_than_the_library(length, stride):
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(64, 64, 3, stride, 1, bias=False)
    maps = torch.randn(16, 64, length, length)

    def results(layer, rounded):
        with torch.autocast("cpu", torch.bfloat16, rounded):
            out = layer(maps).float()
        return out, *torch.autograd.grad(out.square().sum(), layer.weight)

    ours, theirs = (results(layer, True) for layer in (SmallMapConvolution(plain), plain))
    for own, library, exact in zip(ours, theirs, results(plain, False), strict=True):
        assert (own - exact).norm() < 3 * (library - exact).norm()


def test_a_resnet_trains_as_it_does_without(stack_of, configure, monkeypatch):
    pair = configure(encoder="resnet", finetune="all", size=64, lr=1e-5, batch=8), 8
    resnet = Pretrained(architecture="resnet10t")
    quick = stack_of(pair, pretrained=resnet)
    monkeypatch.setattr(winograd, "_FEWEST_CHANNELS", 10**6)
    plain = stack_of(pair, pretrained=resnet)
    replaced = [
        sum(isinstance(m, SmallMapConvolution) for m in s.encoder.modules()) for s in (quick, plain)
    ]
    assert replaced == [6, 0]
    assert quick.weights(0).keys() == plain.weights(0).keys()
    for stack in (quick, plain):
        stack.train(2)
    np.testing.assert_allclose(
        *(s.predict([np.arange(9, 13)])[0].concepts for s in (quick, plain)), atol=1e-4
    )
