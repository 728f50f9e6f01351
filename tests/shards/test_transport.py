"""These tests read object stores through fakes that fail as s3fs, gcsfs and huggingface_hub do.

`fsspec.url_to_fs` is replaced, so no real client is made and none looks for credentials.
"""

import hashlib
import socket
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from helpers import write_domain

from streamtta import InputError
from streamtta.shards import download, shard, transport
from streamtta.shards.manifest import Manifest
from streamtta.shards.samples import Samples


class NoCredentialsError(Exception):
    pass


class Store(fsspec.AbstractFileSystem):
    """This store serves the working folder, and repeats its answers until they are invalidated."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.anonymous, self.cached, self.tags = False, {}, {"ETag": '"1"'}
        self.check = lambda path: None

    def invalidate_cache(self, path=None):
        self.cached.clear()

    def info(self, path):
        self.check(Path(path))
        size = Path(path).stat().st_size
        kind = "directory" if Path(path).is_dir() else "file"
        return self.cached.setdefault(path, {"name": path, "size": size, "type": kind, **self.tags})

    def ls(self, path, detail=True):
        return [self.info(path), *(self.info(str(each)) for each in Path(path).iterdir())]

    def cat_file(self, path, start=None, end=None):
        return Path(path).read_bytes()[start:end]


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    def url_to_fs(url, anon=False):
        store.anonymous = anon
        return store, url.partition("://")[2]

    store = Store()
    monkeypatch.setattr(fsspec, "url_to_fs", url_to_fs)
    monkeypatch.setenv("STREAMTTA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "RETRY_SECONDS", (0,))
    monkeypatch.setattr(download, "_offline_until", {})
    monkeypatch.setattr(transport, "_filesystems", {})
    monkeypatch.setattr(shard, "LONGEST_GAP", 5)
    write_domain("bucket/d", 4, shard_size=2)
    return store


def labels(pattern):
    return Samples([pattern], ".").labels.tolist()


def raising(error, cause=None, when=lambda path: True):
    def check(path):
        if when(path):
            raise error from cause

    return check


@pytest.mark.parametrize("pattern", ["d", "d/", "*", "*/?*.tar", "**/*.tar", "d/{0..1}.tar"])
def test_a_stores_shards_are_known_by_their_urls(pattern):
    samples = Samples([f"s3://bucket/{pattern}"], ".")
    assert samples.labels.tolist() == [0, 1, 2, 3]
    urls = b"s3://bucket/d/0.tars3://bucket/d/1.tar"
    assert samples.digest == hashlib.sha256(urls).hexdigest()


def test_an_object_without_a_hash_is_versioned_by_its_generation(store):
    store.tags = {"generation": "1"}
    before = Samples(["gs://bucket/d"], ".")
    fingerprints = before.content_fingerprints(0)
    assert before.labels.tolist() == [0, 1, 2, 3]
    write_domain("bucket/d", 4, shard_size=2, label=lambda n: 3)
    store.tags = {"generation": "2"}
    after = Samples(["gs://bucket/d"], ".")
    assert after.labels.tolist() == [3, 3, 3, 3]
    assert after.content_fingerprints(0)["sizes"] == fingerprints["sizes"]
    assert after.content_fingerprints(0)["ETags"] != fingerprints["ETags"]


@pytest.mark.parametrize("error", [PermissionError("Forbidden"), OSError("Forbidden: b/o\nno")])
def test_a_bucket_that_may_not_be_listed_is_read_by_name(store, error):
    store.check = raising(error, when=lambda path: not path.is_file())
    assert labels("s3://bucket/d/{0..1}.tar") == [0, 1, 2, 3]
    with pytest.raises(InputError, match="may not be listed, name its shards"):
        labels("s3://bucket/d")
    with pytest.raises(InputError, match=r"may end at 1\.tar"):
        labels("s3://bucket/d/{0..9999}.tar")
    Manifest(None, {"0.tar": 2, "1.tar": 2}).write(Path("bucket/d"))
    assert labels("s3://bucket/d") == labels("s3://bucket/d/{0..9999}.tar") == [0, 1, 2, 3]


def test_a_public_bucket_needs_no_credentials(store):
    store.check = raising(NoCredentialsError(), when=lambda path: not store.anonymous)
    assert labels("s3://bucket/d") == [0, 1, 2, 3]


@pytest.mark.parametrize("pattern", ["d", "d/*.tar", "d/{0..1}.tar", "d/{0..9999}.tar"])
def test_a_filled_cache_serves_without_the_store(store, pattern):
    labels(f"gs://bucket/{pattern}")
    store.check = raising(Exception("cannot connect"), socket.gaierror())
    assert labels(f"gs://bucket/{pattern}") == [0, 1, 2, 3]
    with pytest.raises(InputError, match="cannot connect"):
        labels("gs://bucket/other")


def test_being_offline_does_not_turn_a_refusal_into_the_end_of_a_range(store):
    for check in (
        raising(PermissionError(), when=lambda path: path.name == "1.tar"),
        raising(ConnectionError()),
    ):
        store.check = check
        with pytest.raises(InputError, match=r"may end at 0\.tar"):
            labels("s3://bucket/d/{0..9999}.tar")


def test_a_stores_own_error_is_not_taken_for_being_offline(store):
    labels("s3://bucket/d")
    store.check = raising(OSError("internal error"))
    with pytest.raises(InputError, match="internal error"):
        labels("s3://bucket/d")


@pytest.mark.parametrize("pattern", ["", "/0.tar", "/*.tar", "/{0..9999}.tar"])
def test_the_hubs_hint_to_log_in_is_passed_on(store, pattern):
    hint = "datasets/a/b (repository not found). If the repo is private, make sure you are ..."
    store.check = raising(FileNotFoundError(hint), OSError("401 Client Error"))
    with pytest.raises(InputError, match="If the repo is private, make sure"):
        labels(f"hf://datasets/a/b{pattern}")


def test_a_gated_repository_is_refused_with_the_hubs_words(store):
    gated = OSError("Access to dataset a/b is restricted. Please log in.")
    gated.response = SimpleNamespace(status_code=401)
    store.check = raising(gated)
    with pytest.raises(InputError, match="Please log in"):
        labels("hf://datasets/a/b/{0..9999}.tar")


def test_a_login_in_a_stores_url_is_refused_and_not_shown():
    with pytest.raises(InputError, match=r"^cannot read 's3://bucket/d': a store's URL holds no"):
        labels("s3://KEY:SECRET@bucket/d")
