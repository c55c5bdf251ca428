"""Encoders from files, the hub and users' code, against timm's own loading."""

import json
import shutil
import sys

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from cbmtune.cbm.config import Config
from cbmtune.cbm.encoders.encoder import Encoder
from cbmtune.cbm.encoders.pretrained import Pretrained, find_pretrained
from cbmtune.cbm.saved.model import Model
from cbmtune.cbm.saved.refit import refit
from cbmtune.cluster.errors import UserError
from cbmtune.cluster.storage.uris import open_store

GREY = torch.randint(256, (3, 32, 32, 1), generator=torch.Generator().manual_seed(0)).byte()
PIXELS = GREY.expand(-1, -1, -1, 3)
DEEPER = {"depth": 7, "img_size": 32, "init_values": 0.5}


def saved(folder, architecture, arguments=(), **described):
    """A network with random weights, as timm saves it for the hub."""
    network = timm.create_model(architecture, num_classes=3, **dict(arguments))
    network.pretrained_cfg = network.pretrained_cfg | described
    timm.models.save_for_hf(network, folder, model_args=dict(arguments), safe_serialization=True)
    return folder


def features(pretrained):
    return Encoder(Config(size=32), pretrained, "float32").frozen(PIXELS)


def features_by_timm(network):
    mean, std = (torch.tensor(network.pretrained_cfg[name]) for name in ("mean", "std"))
    views = ((GREY / 255 - mean) / std).permute(0, 3, 1, 2)
    return network.eval().forward_head(network.forward_features(views), pre_logits=True)


@pytest.mark.parametrize(
    ("architecture", "arguments", "described"),
    [
        ("test_resnet", {}, {"mean": (0.1, 0.2, 0.3), "std": (0.9, 0.1, 0.4)}),
        ("test_resnet", {"act_layer": "gelu"}, {}),
        ("test_resnet", {"in_chans": 1}, {"mean": (0.2,), "std": (0.1,)}),
        ("test_vit", DEEPER, {}),
        ("eva02_tiny_patch14_224", {"depth": 1, "patch_size": 16, "img_size": 32}, {}),
        ("test_vit", {"global_pool": "avg", "img_size": 32}, {}),
    ],
    ids=str,
)
def test_a_saved_model_gives_timms_own_features(tmp_path, architecture, arguments, described):
    folder = saved(tmp_path, architecture, arguments, **described)
    expected = features_by_timm(timm.create_model(f"local-dir:{folder}", pretrained=True))
    found = find_pretrained(str(folder))
    torch.testing.assert_close(features(found), expected, atol=1e-4, rtol=1e-4)
    assert found == find_pretrained(f"local-dir:{folder}")
    assert found == find_pretrained(f"{folder}/model.safetensors")


def test_a_file_that_is_named_after_its_architecture_needs_no_config(tmp_path):
    theirs = timm.create_model("resnet10t")
    save_file(theirs.state_dict(), path := tmp_path / "resnet10t.mine.safetensors")
    (tmp_path / "config.json").write_text('{"about": "something else"}')
    found = features(find_pretrained(str(path)))
    torch.testing.assert_close(found, features_by_timm(theirs), atol=1e-4, rtol=1e-4)


def test_a_hub_name_is_read_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    home = tmp_path / "models--lab--net"
    saved(home / "snapshots" / ("0" * 40), "test_vit", DEEPER, mean=(0.0, 0.1, 0.2))
    (home / "refs").mkdir()
    (home / "refs" / "v2").write_text("0" * 40)
    expected = features_by_timm(timm.create_model("hf-hub:lab/net@v2", pretrained=True))
    found = features(find_pretrained("hf-hub:lab/net@v2"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match=r"config\.json from huggingface\.co/lab/net"):
        find_pretrained("hf-hub:lab/net")


def test_the_config_is_part_of_the_digest_and_of_a_saved_model(tmp_path, configure, digits):
    folder = saved(tmp_path / "net", "test_resnet", {"act_layer": "gelu"}, mean=(0.0, 0.1, 0.2))
    pretrained, pixels, offsets = find_pretrained(str(folder)), digits.pixels(8), digits.offsets[:9]
    model = refit(configure(epochs=1), digits, pretrained, 0)
    model.save(open_store(tmp_path / "model"))
    loaded = Model.load(str(tmp_path / "model")).members[0].encoder.each[0]
    expected = Encoder(model.card.config, pretrained, "float32")
    views = torch.tensor(pixels[: offsets[-1]])
    assert torch.equal(loaded.frozen(views), expected.frozen(views))

    described = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(described | {"model_args": {}}))
    assert find_pretrained(str(folder)).digest != pretrained.digest


def test_weights_that_do_not_all_fit_are_refused(tmp_path):
    weights = load_file(saved(tmp_path / "net", "test_resnet") / "model.safetensors")
    path = tmp_path / "test_resnet.safetensors"
    for content, cause in [
        ({"w": torch.zeros(1)}, "lacks conv1"),
        ({n: w for n, w in weights.items() if n != "bn1.running_var"}, "lacks bn1.running_var"),
        (weights | {"layer1.0.se.fc1.weight": torch.zeros(1)}, "no place for layer1.0.se"),
        (weights | {"bn1.weight": torch.zeros(1)}, "size mismatch"),
    ]:
        save_file(content, path)
        with pytest.raises(UserError, match=f"do not fit test_resnet.*{cause}"):
            find_pretrained(str(path))
    deeper = saved(tmp_path / "vit", "test_vit", {"depth": 7}) / "model.safetensors"
    with pytest.raises(UserError, match=r"no place for blocks\.6"):
        find_pretrained(str(shutil.copy(deeper, tmp_path / "test_vit.safetensors")))


def test_a_stored_run_keeps_the_network_that_it_was_given(tmp_path):
    """Version 0.1 ignored config.json and dropped extra weights, and its fits rest on that."""
    file = saved(tmp_path, "test_vit", {"depth": 7}, mean=(0.0, 0.1, 0.2)) / "model.safetensors"
    stored = Pretrained(architecture="test_vit", digest="0", location=str(file))
    encoder = Encoder(Config(size=32), stored, "float32")
    assert (len(encoder.network.blocks), encoder.mean.unique().tolist()) == (6, [0.5])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"architectures": ["ViTModel"]}', "names no timm architecture"),
        ("[1", "names no timm architecture"),
        ('{"architecture": "resnet1"}', "has no 'resnet1'"),
        ('{"architecture": "test_resnet", "model_args": {"checkpoint_path": "a"}}', "Remove it"),
        ('{"architecture": "test_resnet", "model_args": {"in_chans": 4}}', "4 channels"),
        ('{"architecture": "test_resnet", "model_args": {"colour": 4}}', "colour"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, config, message):
    (saved(tmp_path, "test_resnet") / "config.json").write_text(config)
    with pytest.raises(UserError, match=message):
        find_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18.tv_in2k", "Did you mean 'resnet18.tv_in1k'"),
        ("no such..thing", "no pretrained model"),
        ("weights.pth", "not a .safetensors file"),
        ("timm/resnet18.tv_in1k", "hf-hub:OWNER/NAME"),
    ],
)
def test_a_wrong_encoder_is_named(name, message):
    with pytest.raises(UserError, match=message):
        find_pretrained(name)


OWN = """
import pathlib, torch, own_layers
def encoder():
    layer = own_layers.Flat(3 * 32 * 32, 4)
    layer.bias.data.fill_(float(pathlib.Path("bias.txt").read_text()))
    return layer
"""
LAYERS = """
import torch
class Flat(torch.nn.Linear):
    def forward(self, views):
        return super().forward(views.flatten(1))
"""


def test_a_users_encoder_is_known_by_the_network_that_it_builds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, text in {"own_net.py": OWN, "own_layers.py": LAYERS, "bias.txt": "1"}.items():
        (tmp_path / name).write_text(text)
    first = find_pretrained("own_net:encoder")
    assert find_pretrained("own_net:encoder") == first
    (tmp_path / "bias.txt").write_text("2")
    second = find_pretrained("own_net:encoder")
    (tmp_path / "own_layers.py").write_text(LAYERS.replace("flatten(1)", "flatten(1) / 2"))
    assert len({first, second, find_pretrained("own_net:encoder")}) == 3
    with pytest.raises(UserError, match="builds another network"):
        features(first)
