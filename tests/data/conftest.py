import pytest

from tests.data.corpora import write_tokenizer
from tests.stores import bucket, gcs, proxy, root, s3  # noqa: F401


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty data cache for each test."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RAYTRAIN_CACHE", str(folder))
    return folder / "data"


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
