from dataclasses import replace

import numpy as np
import pytest
import torch

from cbmtune.cbm.encoders.encoder import Encoder
from cbmtune.cbm.encoders.patches import as_patches
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.maps import attribution
from cbmtune.cbm.maps.attribution import SIZE, concept_maps
from cbmtune.cbm.maps.pointing import pointings
from cbmtune.cluster.errors import UserError


def share_found(model, drawn, count=24):
    """How often a present finding's map peaks in the right view, within 2 px of its square."""
    pixels, found = drawn.dataset.pixels(*model.card.config.framing), []
    for at, places in enumerate(drawn.places[:count]):
        maps = concept_maps(model, pixels[2 * at : 2 * at + 2])
        for name, (view, x, y) in places.items():
            own = maps[:, model.card.meaning.columns.index(name)]
            peak = np.unravel_index(own.argmax(), own.shape)
            distance = np.abs((np.array(peak[1:]) + 0.5) * 32 / SIZE - (y, x)).max()
            found.append(peak[0] == view and distance <= 5)
    return np.mean(found)


@pytest.mark.parametrize(
    "settings",
    [
        {"mirror": True, "standardise": True},
        {"zoom": 1.3, "fusion": "attention", "standardise": True},
        {"finetune": "last", "encoders": "per-view", "mirror": True},
        {"finetune": "all", "mirror": True, "model": "cbm-ar", "epochs": 8},
        {"silhouette": True, "standardise": True, "model": "cem"},
        {"model": "ridge", "depths": 1, "mirror": True},
        {"depths": 1, "pooling": "centre", "projection": 16},
    ],
    ids=str,
)
def test_maps_peak_where_the_finding_was_drawn(fit, drawn, settings):
    assert share_found(fit(**settings), drawn) >= 0.85


def test_an_encoder_that_turns_its_input_gets_upright_maps(fit_colours, drawn):
    assert share_found(fit_colours(), drawn, 12) >= 0.85


@pytest.mark.parametrize(
    ("name", "layer", "side"),
    [
        ("test_resnet", "layer4", 2),
        ("test_vit", "blocks.5.attn.qkv", 4),
        ("test_vit2", "blocks", 4),
        ("test_mambaout", "stages", 2),
    ],
)
def test_the_patches_of_each_family_of_encoder_are_found(configure, name, layer, side):
    encoder = Encoder(configure(size=64), Pretrained(architecture=name), "float32")
    pixels = torch.randint(256, (1, 64, 64, 3), generator=torch.Generator().manual_seed(0))
    found, outputs = attribution._patch_layer(encoder, pixels), []
    encoder.get_submodule(found).register_forward_hook(lambda *a: outputs.append(a[2]))
    encoder.whole(pixels)
    assert found.startswith(f"network.{layer}")
    assert as_patches(outputs[0]).shape[1:3] == (side, side)


def test_an_ensembles_map_is_the_mean_of_its_members(fit, drawn):
    first, second = (fit(epochs=epochs, finetune="last") for epochs in (1, 2))
    both, views = replace(first, members=first.members + second.members), drawn.dataset.pixels(32)
    each = [concept_maps(model, views[2:4]) for model in (first, second, both)]
    np.testing.assert_allclose(each[2], (each[0] + each[1]) / 2, atol=1e-6)


def test_a_view_that_is_not_read_has_no_map(fit, drawn):
    maps = concept_maps(fit(model="single-cbm", epochs=1), drawn.dataset.pixels(32)[2:4])
    assert maps[0].any() and not maps[1].any()


def test_a_black_box_has_no_maps(fit, drawn):
    with pytest.raises(UserError, match="has no maps"):
        concept_maps(fit(model="standard", epochs=1), drawn.dataset.pixels(32)[:2])


def test_only_the_masked_finding_wins_the_pointing_game(fit, drawn):
    found = dict(pointings(fit(standardise=True), drawn.dataset))
    assert len(found["red"].hits) == 60 and len(found["green"].hits) == 30
    assert found["red"].hits.mean() > 0.6 and found["green"].hits.mean() < 0.1
    assert found["red"].areas == pytest.approx(18 / 1024, abs=0.002)
    assert found["red"].swapped.mean() == pytest.approx(1 / 32, abs=0.02)
