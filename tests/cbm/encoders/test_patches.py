import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from cbmtune.cbm.encoders.encoder import Encoder
from cbmtune.cbm.encoders.patches import mask_shares, resampled
from cbmtune.cbm.encoders.pretrained import Pretrained

PIXELS = torch.randint(256, (2, 64, 64, 4), generator=torch.Generator().manual_seed(0))
PIXELS[..., 3] = 0
PIXELS[:, 16:32, 32:48, 3] = 1


def encoder(configure, name, **settings):
    return Encoder(configure(size=64, **settings), Pretrained(architecture=name), "float32")


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_vit", "test_vit2", "test_mambaout", "test_convnext", "tiny"]
)
def test_a_row_starts_with_the_encoders_own_vector_in_every_family(configure, name):
    pooled = encoder(configure, name, depths=4, focus_grid=2, silhouette=True)
    rows, layout = pooled.frozen(PIXELS), pooled.layout
    own = encoder(configure, name, silhouette=True).frozen(PIXELS)
    assert rows.shape == (2, layout.width)
    assert len(pooled.patches.layers) >= (1 if name == "tiny" else 3)
    torch.testing.assert_close(rows[:, layout.columns("own")], own)
    grid = rows[:, layout.columns("focus")].view(2, 4, layout.channels)
    torch.testing.assert_close(grid.mean(1), rows[:, own.shape[1] :][:, : layout.channels])


def test_a_transformer_is_read_at_its_tokens_without_the_class_token(configure):
    pooled = encoder(configure, "test_vit", depths=2, focus_grid=4, silhouette=True)
    views = (PIXELS[..., :3].permute(0, 3, 1, 2) / 255 - pooled.mean) / pooled.std
    blocks = pooled.network.forward_intermediates(views, [3, 5], output_fmt="NLC")[1]
    tokens = torch.cat([functional.layer_norm(each, each.shape[-1:]) for each in blocks], -1)
    rows, layout = pooled.frozen(PIXELS), pooled.layout
    torch.testing.assert_close(rows[:, layout.columns("focus")], tokens.flatten(1))
    inside = rows[:, layout.columns("mask")][:, : layout.channels]
    torch.testing.assert_close(inside, tokens[:, 4 + 2], atol=1e-3, rtol=0)


def test_mirrored_patches_are_turned_back_before_they_are_averaged(configure):
    pooled = encoder(configure, "test_vit", depths=1, focus_grid=4, mirror=True)
    plain, flipped = (
        pooled.frozen(each)[:, pooled.layout.columns("focus")].view(2, 4, 4, -1)
        for each in (PIXELS[..., :3], PIXELS[..., :3].flip(2))
    )
    torch.testing.assert_close(plain, flipped.flip(2))


def test_an_encoder_without_patches_gives_its_vector_for_every_pooling(configure, monkeypatch):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5))
    monkeypatch.setattr("cbmtune.cbm.encoders.backbones.build_encoder", lambda _: network)
    rows = encoder(configure, "lab:own", depths=4, pooling="focus").frozen(PIXELS[..., :3])
    torch.testing.assert_close(rows, rows[:, :5].repeat(1, 4))


@pytest.mark.parametrize(("before", "after"), [(12, 4), (7, 14), (37, 16)])
def test_resampling_takes_means_over_equal_areas(before, after):
    squares = torch.rand(1, before, before, 2, generator=torch.Generator().manual_seed(0))
    fine = squares.repeat_interleave(after, 1).repeat_interleave(after, 2)
    expected = fine.view(1, after, before, after, before, 2).mean((2, 4))
    torch.testing.assert_close(resampled(squares, after), expected)


def test_a_mask_is_zoomed_as_its_picture_is():
    shares = mask_shares(PIXELS[:1, ..., 3], 2, zoom=2)
    np.testing.assert_allclose(shares[0], [[0, 1], [0, 0]], atol=1e-6)
