import pytest

from lightning_resilience.sync import retries


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and short waits between retries."""
    monkeypatch.setenv("LIGHTNING_RESILIENCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.001)
    return tmp_path / "cache"


@pytest.fixture
def cached_files(cache):
    """The files in the cache, apart from the note on the last failure."""
    return lambda: sorted(path.name for path in cache.rglob("*") if path.is_file() and path.name != "failure.json")
