from pathlib import Path

from cbmtune.cluster.storage.paths import cache_home, resolve_output


def test_the_cache_follows_the_users_settings(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    monkeypatch.setenv("CBM_TUNE_CACHE", "/scratch")
    assert cache_home() == Path("/scratch")
    monkeypatch.delenv("CBM_TUNE_CACHE")
    assert cache_home() == Path("/caches/cbm-tune")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_home() == Path.home() / ".cache" / "cbm-tune"


def test_outputs_are_under_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_output("runs/a") == str(tmp_path / "runs" / "a")


def test_outputs_leave_rays_temporary_folder(tmp_path, monkeypatch):
    (uploaded := tmp_path / "runtime_resources" / "working_dir_files" / "a").mkdir(parents=True)
    monkeypatch.chdir(uploaded)
    assert resolve_output("runs/a") == resolve_output("~/runs/a")
    assert resolve_output("runs/a") == str(Path.home().resolve() / "runs" / "a")
    assert resolve_output("/runs/a") == "/runs/a"
    assert resolve_output("s3://bucket/a") == "s3://bucket/a"
