import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import rows, write_domain

import streamtta
from streamtta.shards import remote


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        self.server.requested.append(Path(self.path).name)
        cut = self.server.cuts.pop() if self.server.cuts else None
        output.write(source.read()[:cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMTTA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0))
    write_domain("served", 96)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")
    ) as server:
        server.requested, server.cuts = [], []
        server.shards = f"http://127.0.0.1:{server.server_port}/{{0..5}}.tar"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def streaming(shards, order="stored"):
    return {
        "stream": {"domains": {"d": {"shards": shards}}, "sequence": ["d"], "order": order},
        "batch_size": 4,
    }


@pytest.mark.parametrize("order", ["stored", "shuffled"])
def test_remote_shards_give_what_local_ones_do(server, scenario, order):
    far, near = (
        rows(
            streamtta.run(scenario | streaming(shards, order), out).predictions(),
            "key",
            "confidence",
        )
        for out, shards in {"far": server.shards, "near": "served"}.items()
    )
    assert far == near
    assert len(far) == 96


def test_stored_order_starts_before_all_shards_have_arrived(server):
    assert next(streamtta.batches(streaming(server.shards))).keys[0] == "00000"
    assert set(server.requested) <= {"0.tar", "1.tar", "2.tar"}


def test_a_cut_download_is_retried(server):
    server.cuts += [4096, 2048]
    assert sum(len(batch.keys) for batch in streamtta.batches(streaming(server.shards))) == 96
    assert server.requested.count("0.tar") == 3


def test_a_download_that_is_always_cut_is_never_read(server):
    server.cuts += [2048] * 3
    with pytest.raises(streamtta.InputError, match="cannot fetch"):
        streamtta.batches(streaming(server.shards))
    assert not list(Path("cache").rglob("*.tar"))


def test_the_cache_keeps_to_its_size(server, monkeypatch):
    monkeypatch.setenv("STREAMTTA_CACHE_GB", str(2.5 * Path("served/0.tar").stat().st_size / 1e9))
    assert sum(len(batch.keys) for batch in streamtta.batches(streaming(server.shards))) == 96
    assert len(list(Path("cache").rglob("*.tar"))) == 2
    with pytest.raises(streamtta.InputError, match="do not fit in the cache"):
        streamtta.batches(streaming(server.shards, "shuffled"))
