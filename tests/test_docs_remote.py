"""The guide to remote shards opens with an example that needs a web server."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import REPOSITORY, rows, write_domain
from test_docs import follow, opening

import streamtta


@pytest.fixture
def server_url(tmp_path):
    """Serve five shards of four images each."""
    write_domain(tmp_path / "served/fashion-mnist", 20, shard_size=4)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_opening_example_plays_every_shard_on_the_server(server_url):
    follow(opening(REPOSITORY / "docs/remote.md").replace("https://HOST", server_url))
    domains = streamtta.load_results("runs/remote").domains()
    assert rows(domains, "learner", "samples") == [("source", 20), ("bn", 20)]
