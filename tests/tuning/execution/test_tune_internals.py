"""The private names of Tune that a sweep relies on are still there."""

import ast
import inspect
from pathlib import Path

import pytest
import ray.tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.tune import PlacementGroupFactory
from ray.tune.execution.tune_controller import TuneController
from ray.tune.utils.object_cache import _ObjectCache

from cbmtune.tuning.execution import tune_internals
from cbmtune.tuning.execution.tune_internals import Controller, IdleActors, patched_tune

TREE = ast.parse(inspect.getsource(tune_internals))
ATTRIBUTES = {node.attr for node in ast.walk(TREE) if isinstance(node, ast.Attribute)}


@pytest.mark.parametrize("name", sorted(n for n in ATTRIBUTES if n[0] == "_" and n[1] != "_"))
def test_a_private_attribute_exists(name):
    owners = (TuneController, RayActorManager, _ObjectCache)
    assert any(f"self.{name}" in inspect.getsource(owner) for owner in owners)


@pytest.mark.parametrize("ours", [Controller, IdleActors])
def test_every_method_overrides_one_of_tunes(ours):
    for name, method in vars(ours).items():
        if inspect.isfunction(method) and name != "__init__":
            theirs = inspect.signature(getattr(ours.__base__, name))
            assert list(inspect.signature(method).parameters) == list(theirs.parameters)


def test_every_patch_has_a_target_and_every_switch_is_read():
    with patched_tune():  # `patch` raises where its target is gone.
        folder = Path(ray.tune.__file__).parent
    source = "".join(path.read_text() for path in folder.rglob("*.py"))
    assert [name for name in tune_internals._SWITCHES if name not in source] == []


def test_idle_actors_are_kept_until_their_resources_are_wanted(monkeypatch):
    cpu, threads, gpu = (PlacementGroupFactory([b]) for b in ({"CPU": 1}, {"CPU": 2}, {"GPU": 1}))
    idle = IdleActors()
    for key, actor in ((cpu, "first"), (cpu, "second"), (gpu, "third")):
        idle.cache_object(key, actor)
    monkeypatch.setitem(tune_internals._IDLE_SECONDS, "GPU", -1)
    assert list(idle.flush_cached_objects()) == ["third"]
    idle.increase_max(gpu)
    assert list(idle.flush_cached_objects()) == []
    idle.increase_max(threads)
    assert list(idle.flush_cached_objects()) == ["first", "second"]
