"""Models of the drawn images, whose findings lie in known places."""

import pytest
from torch import nn

from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.saved.refit import refit


@pytest.fixture(scope="session")
def fit(configure, drawn):
    def train(encoder="tiny", **settings):
        usual = {"size": 32, "epochs": 15, "batch": 16, "lr": 1e-2, "alpha": 10, "fusion": "mean"}
        config = configure(**usual | {"concept_layers": "none"} | settings)
        return refit(
            config, drawn.dataset, Pretrained(architecture=encoder), 0, precision="float32"
        )

    return train


class Colours(nn.Module):
    """A user's own encoder, which turns its input and is blind to grey and to black padding."""

    def forward(self, views):
        return (views - views.mean(1, keepdim=True)).rot90(1, (2, 3)).relu().mean((2, 3))


@pytest.fixture(scope="session")
def fit_colours(fit):
    def train(**settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cbmtune.cbm.encoders.backbones.build_encoder", lambda _: Colours())
            return fit("lab:colours", standardise=True, **settings)

    return train
