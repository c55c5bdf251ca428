import numpy as np
import pytest
import torch

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.augment import AUGMENTATIONS
from cbmtune.cbm.encoders.encoder import Encoder, Encoders
from cbmtune.cbm.encoders.pretrained import Pretrained

PIXELS = torch.randint(256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()


def encoder(architecture, **settings):
    return Encoder(Config(size=32, **settings), Pretrained(architecture=architecture), "float32")


@pytest.mark.parametrize(
    "architecture", ["tiny", "resnet10t", "test_vit", "test_convnext", "test_efficientnet"]
)
def test_the_cached_part_and_the_last_block_make_the_whole_network(architecture):
    whole, split = encoder(architecture, finetune="all"), encoder(architecture, finetune="last")
    assert torch.equal(split.eval()(split.frozen(PIXELS)), whole.eval()(PIXELS))
    trained = {name for name, p in split.named_parameters() if p.requires_grad}
    assert 0 < len(trained) < len(list(split.parameters()))
    assert trained <= split.trained_state().keys() < whole.trained_state().keys()


def test_inception_trains_its_last_block():
    config = Config(size=75, finetune="last")
    model = Encoder(config, Pretrained(architecture="inception_v3"), "float32")
    assert model(model.frozen(torch.zeros(2, 75, 75, 3).byte())).shape == (2, 2048)
    assert {name.split(".")[1] for name in model.trained_state()} == {"Mixed_7c"}


def test_each_position_of_a_view_has_its_own_encoder():
    several = Encoders(encoder("tiny", finetune="all"), positions=2).eval()
    several.each[1].network.last[0].weight.data.neg_()
    found = several(PIXELS, np.array([0, 1, 2]))
    for row, copy in enumerate((0, 1, 1)):
        torch.testing.assert_close(found[row], several.each[copy](PIXELS)[row])


@pytest.mark.parametrize(("batchnorm", "moves"), [("train", {"last"}), ("frozen", set())])
def test_only_the_trained_part_updates_its_statistics(batchnorm, moves):
    model = encoder("tiny", finetune="last", batchnorm=batchnorm).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    model(model.frozen(PIXELS))
    after = model.state_dict()
    assert {n.split(".")[1] for n in before if not torch.equal(before[n], after[n])} == moves


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_each_view_gets_its_own_draw(name):
    views = (PIXELS[:1].permute(0, 3, 1, 2) / 255).repeat(64, 1, 1, 1)
    first, again = (AUGMENTATIONS[name](views, torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, again)
    assert len(first.flatten(1).unique(dim=0)) == {"paper": 64, "flips": 8}[name]


def test_the_black_rectangle_covers_a_twentieth():
    views = AUGMENTATIONS["paper"](torch.ones(60, 3, 64, 64), torch.Generator().manual_seed(0))
    black = (views < 0.1).float().mean((1, 2, 3))
    assert black.min() > 0.04
    assert black.quantile(0.25) == pytest.approx(0.05, abs=0.005)
