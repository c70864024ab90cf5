import pytest


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    """Each test works in an empty folder, as a user does in a project."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("RLLIB_LITE_CACHE_DIR", str(tmp_path / "cache"))
