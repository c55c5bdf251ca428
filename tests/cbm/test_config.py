"""Every setting changes the keys that it should, and no others.

The expectations are written out here from what training does, and read nothing from `Scope`.
"""

import random

import pytest

from cbmtune.cbm.config import SETTINGS, Config, complete
from cbmtune.cbm.encoders.pretrained import Pretrained
from cbmtune.cbm.registry import MODELS
from cbmtune.tuning.spec.sweep_spec import Spec
from cbmtune.tuning.state.ledger import config_id
from cbmtune.tuning.state.run import Run

# What a change of the setting changes. `fit` is the last stage's key and the configuration's id.
RESULT = {"fit", "concept fit"}
SHAPE = RESULT | {"joint stack", "concept stack"}
ENCODER = SHAPE | {"encoder"}
FEATURES = ENCODER | {"features"}
EVERY_STACK = SHAPE | {"target stack"}
TARGET_SHAPE = {"fit", "joint stack", "target stack"}

# Each setting's default, which stored runs rely on; other values; and what it changes.
EXPECTED = {
    "model": (["mvcbm", *MODELS], EVERY_STACK),
    "training": (["joint", "sequential", "independent"], EVERY_STACK - {"concept fit"}),
    "fusion": (["mean", "max", "lstm", "attention", "first"], SHAPE),
    "encoder": (["resnet18.tv_in1k", "tiny"], ENCODER),
    "finetune": (["none", "last", "all"], FEATURES),
    "encoders": (["shared", "per-view"], SHAPE),
    "by_name": ([False, True], SHAPE),
    "batchnorm": (["train", "frozen"], ENCODER),
    "encoder_lr_scale": ([1.0, 0.1], SHAPE),
    "average": ([False, True], SHAPE),
    "size": ([224, 32], FEATURES),
    "zoom": ([1.0, 2.0], FEATURES),
    "depths": ([0, 2, 4], FEATURES),
    "pooling": (["even", "centre", "own"], SHAPE),
    "focus_grid": ([0, 8], FEATURES),
    "projection": ([0, 64, 128], SHAPE),
    "silhouette": ([False, True], FEATURES),
    "mirror": ([False, True], FEATURES),
    "standardise": ([False, True], SHAPE),
    "augment": (["none", "paper", "flips"], FEATURES),
    "concept_layers": (["256-64", "none"], SHAPE),
    "dropout": ([0.0, 0.5], RESULT),
    "class_weights": ([True, False], EVERY_STACK),
    "batch": ([16, 64], EVERY_STACK),
    "concept_noise": ([0.0, 0.3], SHAPE),
    "side": ([5, 10], EVERY_STACK),
    "adversary": ([0.01, 1.0], SHAPE),
    "svm_c": ([0.01, 1.0], RESULT),
    "sparsity": ([1e-3, 0.1], RESULT),
    "alpha": ([1.0, 0.1], RESULT),
    "beta": ([0.01, 1.0], RESULT),
    "gamma": ([0.0, 0.1, 1.0], RESULT),
    "lambda": ([0.05, 1.0], RESULT),
    "optimiser": (["adam", "sgd"], EVERY_STACK),
    "weight_decay": ([0.0, 1e-4], RESULT),
    "halve_every": ([0, 10], RESULT),
    "plateau": ([0, 5], EVERY_STACK),
    "patience": ([0, 5], EVERY_STACK),
    "concept_lr": ([1e-4, 1e-2], RESULT),
    "concept_epochs": ([20, 10], {"fit"}),
    "bottleneck": (["probabilities", "logits", "hard"], TARGET_SHAPE),
    "random_interventions": ([0.0, 0.5], TARGET_SHAPE),
    "target_layers": (["6", "none"], TARGET_SHAPE),
    "cross_fit": ([0.0, 0.1], {"fit"}),
    "warm_start": ([False, True], TARGET_SHAPE),
    "lr": ([1e-4, 1e-2], {"fit"}),
    "epochs": ([40, 10], set()),
}
RUN = Run(
    spec=Spec(),
    defaults={},
    fingerprint="data",
    classes=2,
    folds=2,
    folds_digest="folds",
    precision="float32",
    encoders={
        name: Pretrained(architecture=name, digest=name)
        for name in (*EXPECTED["encoder"][0], "radiomics")
    },
)


def keys(config):
    found = {
        "fit": RUN.key(config, config.stages[-1], 0),
        "features": config.feature_settings(),
        "encoder": config.encoder_config(),
    }
    if config.training == "joint":
        return found | {"joint stack": config.stack_key("joint")}
    return found | {
        "concept fit": RUN.key(config, "concepts", 0),
        "concept stack": config.stack_key("concepts"),
        "target stack": config.stack_key("target"),
    }


def has_effect(name, config):
    frozen, joint = config.finetune == "none", config.training == "joint"
    return name not in MODELS[config.model].fixed and {
        "training": config.model in ("mvcbm", "cbm", "single-cbm"),
        **dict.fromkeys(["encoders", "batchnorm", "encoder_lr_scale", "average"], not frozen),
        "by_name": config.fusion == "mean" and (frozen or config.encoders == "shared"),
        "mirror": config.finetune != "last",
        **dict.fromkeys(["depths", "projection"], frozen),
        **dict.fromkeys(["pooling", "focus_grid"], frozen and config.depths > 0),
        "standardise": frozen and not config.projection,
        "warm_start": config.model in ("mvcbm", "cbm", "single-cbm", "coop", "true-concepts")
        and config.bottleneck != "logits"
        and config.target_layers == "none",
        "cross_fit": config.model == "ridge" and config.target_layers == "none",
        "random_interventions": config.model in ("mvcbm", "cbm", "single-cbm", "coop")
        and config.bottleneck != "logits"
        and config.training != "independent",
        **dict.fromkeys(["side", "adversary"], config.model == "ssmvcbm"),
        "svm_c": config.model in ("pcbm", "pcbm-h"),
        "sparsity": config.model in ("pcbm", "pcbm-h", "label-free"),
        "alpha": joint,
        "beta": config.model == "coop",
        "lambda": config.gamma > 0,
        **dict.fromkeys(["concept_lr", "concept_epochs"], not joint),
        "bottleneck": config.training != "independent",
    }.get(name, True)


def test_every_setting_has_an_expectation_and_keeps_its_default():
    defaults = {name: values[0] for name, (values, _) in EXPECTED.items()}
    assert Config().model_dump(by_alias=True) == defaults


@pytest.mark.parametrize("training", EXPECTED["training"][0])
@pytest.mark.parametrize("model", MODELS)
def test_a_setting_changes_the_keys_that_it_should_and_no_others(model, training):
    draw = random.Random(model + training)
    point = {name: draw.choice(values) for name, (values, _) in EXPECTED.items()}
    point |= {"model": model, "training": training}
    before = complete(point, 2)
    was, values = keys(before), before.model_dump(by_alias=True)
    assert list(before.settings()) == [name for name in SETTINGS if has_effect(name, before)]
    for name, (options, _) in EXPECTED.items():
        for value in set(options) - {point[name]}:
            after = complete(point | {name: value}, 2)
            # One setting may bring others in or out, as `finetune` does `average`.
            moved = [n for n, v in after.model_dump(by_alias=True).items() if v != values[n]]
            assert (name in moved) == has_effect(name, before), name
            now = keys(after)
            common = was.keys() & now.keys()
            expected = set().union(*(EXPECTED[n][1] for n in moved)) & common
            assert {key for key in common if was[key] != now[key]} == expected, (name, value)
            assert (config_id(before) != config_id(after)) == ("fit" in expected), name
