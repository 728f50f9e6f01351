"""Remote shards play as local ones do. The server is a thread of the test, on the loopback."""

import hashlib
import io
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tarfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import encoded, rows, write, write_domain, write_tar

import streamtta
from streamtta import bundled
from streamtta.runs.recorder import Recorder
from streamtta.shards import download, shard, transport
from streamtta.shards.manifest import Manifest
from streamtta.shards.samples import Samples
from streamtta.stream import plan
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream
from streamtta.stream.loader import Loader
from streamtta.vision.preprocessing import Preprocessing


class Handler(SimpleHTTPRequestHandler):
    """This serves a folder. The server's attributes record the requests and script the faults."""

    @property
    def name(self):
        return Path(self.path.partition("?")[0]).name

    def translate_path(self, path):
        return super().translate_path("/v2" + path if "v=2" in path else path)

    @property
    def kind(self):
        return "stamp" if self.headers["Range"] else "file"

    def send_head(self):
        self.server.asked.append((self.command, self.kind, self.name))
        if refusals := self.server.refusals.get((self.kind, self.name)):
            status, retry_after = refusals.pop()
            self.send_response(status)
            self.send_header("Retry-After", retry_after)
            return self.end_headers()
        path = Path(self.translate_path(self.path))
        if self.server.forbids(self.path, path):
            return self.send_error(403)
        self.server.logins.add(self.headers["Authorization"])
        if self.kind == "file" or not path.is_file() or not self.server.serves_ranges:
            return super().send_head()
        self.send_response(206)
        self.send_header("Content-Length", "1")
        self.send_header("Content-Range", f"bytes 0-0/{path.stat().st_size}")
        self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
        self.end_headers()
        return io.BytesIO(path.read_bytes()[:1])

    def send_header(self, keyword, value):
        if keyword not in self.server.withheld:
            super().send_header(keyword, value)

    def copyfile(self, source, output):
        if self.kind == "stamp":
            with suppress(ConnectionError):  # The client reads only the headers.
                output.write(source.read())
            return
        self.server.requested.append(self.name)
        cut = self.server.cuts.pop() if self.server.cuts else None
        data = source.read()[:cut]
        if self.name == self.server.stalls:
            output.write(data[:100])
            self.server.stalled.set()
            self.server.ended.wait()
            return
        for start in range(0, len(data), 4096):
            time.sleep(self.server.pause)
            output.write(data[start : start + 4096])

    def do_CONNECT(self):
        """Act as a proxy that is also the far end of its tunnel."""
        self.server.tunnels.append(self.path)
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            Handler(inner, self.client_address, self.server, directory=self.directory)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.requested, server.cuts, server.tunnels, server.logins = [], [], [], set()
        server.refusals, server.stalls, server.pause = {}, None, 0
        server.asked, server.withheld, server.serves_ranges = [], (), True
        server.forbids = lambda url, path: False
        server.stalled, server.ended = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.shards = f"{server.url}/{{0..5}}.tar"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("STREAMTTA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(shard, "LONGEST_GAP", 5)
    write_domain("served", 96)
    yield
    download.cancel_downloads()
    download.allow_downloads()


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path / "served") as server:
        yield server


def opened(shards):
    return StreamData(Stream(**streaming(shards)["stream"]))


def played(shards):
    return [key for batch in streamtta.batches(streaming(shards)) for key in batch.keys]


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


def test_only_a_stall_times_out(server, monkeypatch):
    monkeypatch.setattr(transport, "STALL_SECONDS", 0.5)
    server.pause, server.stalls = 0.08, "1.tar"  # Ten pauses outlast the timeout.
    assert len(played(f"{server.url}/0.tar")) == 16
    monkeypatch.setattr(transport, "STALL_SECONDS", 0.1)
    with pytest.raises(streamtta.InputError, match=r"nothing arrived for 0\.1 s"):
        played(f"{server.url}/1.tar")


def test_cancelling_frees_readers_and_leaves_no_partial_file(server):
    server.stalls = "1.tar"
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(played, server.shards) for _ in range(2)]
        assert server.stalled.wait(20)
        download.cancel_downloads()
        for reader in readers:
            with pytest.raises(download.DownloadCancelledError):
                reader.result(20)
    download.stop_fetching_ahead()
    assert not list(Path("cache").rglob("*.partial"))
    server.stalls = None
    download.allow_downloads()
    assert len(played(server.shards)) == 96


def test_closing_a_stream_does_not_wait_for_a_stalled_download(server):
    Manifest(None, {f"{n}.tar": 16 for n in range(6)}).write(Path("served"))
    server.stalls = "1.tar"
    stream = streamtta.batches(streaming(server.url) | {"batch_size": 16})
    assert len(next(stream).keys) == 16
    assert server.stalled.wait(20)
    stream.close()
    assert server.requested.count("1.tar") == 1  # It did not time out and start again.


READER = """
import signal, sys
from streamtta.shards import download, samples
signal.signal(signal.SIGTERM, lambda *_: download.cancel_downloads())
try:
    len(samples.Samples([sys.argv[1]], "."))
except download.DownloadCancelledError:
    sys.exit(143)
"""


@pytest.mark.parametrize(("stop", "status", "left"), [("terminate", 143, 0), ("kill", -9, 1)])
def test_a_stalled_process_stops_and_its_partial_file_goes(server, stop, status, left):
    server.stalls = "0.tar"
    with subprocess.Popen([sys.executable, "-c", READER, server.shards]) as reader:
        assert server.stalled.wait(30)
        getattr(reader, stop)()
        assert reader.wait(20) == status
    assert len(list(Path("cache").rglob("*.partial"))) == left
    played(f"{server.url}/1.tar")
    assert not list(Path("cache").rglob("*.partial"))


@pytest.mark.parametrize(
    "request_", [("file", "streamtta.json"), ("stamp", "0.tar"), ("file", "0.tar")]
)
def test_a_busy_server_is_asked_again_when_it_says(server, monkeypatch, request_):
    Manifest(tuple("abcd"), {"0.tar": 16}).write(Path("served"))
    pauses = []
    monkeypatch.setattr(download._Waiter, "sleep", lambda _, seconds: pauses.append(seconds))
    server.refusals[request_] = [(503, formatdate(time.time() + 300, usegmt=True)), (429, "7")]
    data = opened(f"{server.url}/0.tar")
    assert (data.class_names, len(data.samples["d"].labels)) == (tuple("abcd"), 16)
    assert pauses == [7, pytest.approx(300, abs=60)]


@pytest.mark.parametrize(("wait", "message"), [("0", "503"), ("7200", "try again in 7,200 s")])
def test_a_manifest_that_stays_unavailable_is_an_error(server, wait, message):
    server.refusals["file", "streamtta.json"] = [(503, wait)] * 3
    with pytest.raises(streamtta.InputError, match=f"streamtta.json.*{message}"):
        opened(server.shards)


def test_a_signed_url_needs_neither_head_nor_a_manifest_and_stays_secret(server):
    server.refusals = {("file", "streamtta.json"): [(403, "")] * 2}
    url = server.url.replace("://", "://me:secret@")
    assert len(played(f"{url}/0.tar?signature=a/b")) == 16
    assert server.asked[2:] == [("GET", "stamp", "0.tar"), ("GET", "file", "0.tar")]
    assert server.logins == {"Basic bWU6c2VjcmV0"}
    with pytest.raises(streamtta.InputError, match=r"fetch http://127[.:\d]+/9\.tar: .*404"):
        played(f"{url}/9.tar?signature=a/b")


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_https_proxy_is_honoured(server, tmp_path, monkeypatch):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), *files.split()], check=True, capture_output=True)
    with serving(tmp_path / "served") as proxy:
        proxy.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        proxy.tls.load_cert_chain("cert.pem", "key.pem")
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert len(played(f"https://127.0.0.1:{server.server_port}/0.tar")) == 16
    assert set(proxy.tunnels) == {f"127.0.0.1:{server.server_port}"}


def differ(one, other):
    return any(other.get(key, digest) != digest for key, digest in one.items())


def test_fingerprints_change_with_the_content_and_not_with_the_signature(server):
    write_domain("served/v2", 96, label=lambda n: (n + (n == 90)) % 4)
    for path in Path("served").rglob("*.tar"):
        os.utime(path, (5, 5))
    first, renewed, other = (opened(server.shards + query) for query in ("?s=1", "?s=2", "?v=2"))
    assert first.digest == renewed.digest == other.digest
    assert first.content_fingerprints == renewed.content_fingerprints
    assert differ(first.content_fingerprints, other.content_fingerprints)
    assert not differ(first.content_fingerprints, opened(server.shards).content_fingerprints)
    assert opened("served").content_fingerprints == {}


def test_a_shard_that_changed_behind_its_url_is_noticed_and_fetched_again(server):
    before = opened(server.shards)
    fingerprints, labels = before.content_fingerprints, before.samples["d"].labels
    write_domain("served/new", 96, label=lambda n: 0)
    os.utime(shutil.copy("served/new/5.tar", "served"), (5, 5))
    after = opened(server.shards)
    assert differ(fingerprints, after.content_fingerprints)
    assert after.samples["d"].labels.tolist() == [*labels[:80], *[0] * 16]


def test_a_server_that_tells_no_version_is_not_trusted_by_size(server, monkeypatch):
    server.withheld = ["Last-Modified"]
    fingerprints = opened(server.shards).content_fingerprints
    monkeypatch.setattr(download, "_THIS_PROCESS", "second")
    assert opened(server.shards).content_fingerprints == fingerprints
    write_domain("served", 96, label=lambda n: 0 if n >= 80 else n % 4)
    monkeypatch.setattr(download, "_THIS_PROCESS", "third")
    after = opened(server.shards)
    assert differ(fingerprints, after.content_fingerprints)
    assert after.samples["d"].labels[80:].tolist() == [0] * 16


def test_a_shard_that_is_replaced_in_the_middle_of_a_run_is_refused(server):
    samples = Samples([server.shards], ".")
    samples.content_fingerprints(0)
    write_domain("served", 1)
    with pytest.raises(streamtta.InputError, match=r"0\.tar was replaced while it was in use"):
        len(samples)


def test_a_server_without_ranges_gives_the_same_fingerprints(server):
    fingerprints, server.serves_ranges = opened(server.shards).content_fingerprints, False
    assert opened(server.shards).content_fingerprints == fingerprints


@pytest.mark.parametrize("pattern", ["", "/?token=T", "/*.tar", "/{0..5}.tar", "/{0..9999}.tar"])
def test_a_filled_cache_serves_without_the_server(tmp_path, pattern):
    with serving(tmp_path / "served") as server:
        shards = server.url + pattern
        keys, fingerprints = played(shards), opened(shards).content_fingerprints
        server.shutdown()
        server.socket.close()
        with socket.socket() as held:  # It refuses connections, and keeps others off the port.
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(server.server_address)
            assert (played(shards), opened(shards).content_fingerprints) == (keys, fingerprints)
    assert len(keys) == 96


@pytest.mark.parametrize(
    ("pattern", "count"), [("a b", 2), ("a b/*.tar", 2), ("a*", 2), ("*/1.tar", 1), ("**/0*", 17)]
)
def test_a_folders_token_and_login_go_with_its_listing_and_its_shards(server, pattern, count):
    write_domain("served/a b", 2, shard_size=1)
    server.forbids = lambda url, path: not url.endswith("?token=T")
    assert len(played(f"{server.url.replace('://', '://me:p*w@')}/{pattern}?token=T")) == count
    assert server.logins == {"Basic bWU6cCp3"}


@pytest.mark.parametrize("pattern", ["", "/*.tar", "/{0..9999}.tar"])
def test_remote_shards_are_checked_against_nshards(server, pattern):
    write("served/nshards.txt", "7")
    with pytest.raises(streamtta.InputError, match="says 7 shards, but 6 were found"):
        opened(server.url + pattern)


def test_a_refusal_does_not_end_an_open_range(server):
    server.forbids = lambda url, path: path.name in ("3.tar", "4.tar", "5.tar")
    with pytest.raises(streamtta.InputError, match=r"3\.tar: HTTP Error 403.*may end at 2\.tar"):
        opened(f"{server.url}/{{0..9999}}.tar")
    assert len(played(f"{server.url}/{{0..2}}.tar")) == 48


def test_nshards_ends_an_open_range_on_a_server_that_refuses_absent_files(server):
    server.forbids = lambda url, path: not path.is_file()
    write("served/nshards.txt", "6")
    samples = Samples(["{0..9999}.tar"], server.url)
    assert samples.range_ends == [("{0..9999}.tar", "5.tar", 6)]


def test_cccs_pattern_plays_to_the_end_and_each_sample_names_its_shard(server):
    names = [f"serial_{n:05}.tar" for n in range(3)]
    for n, name in enumerate(names):
        sample = {"sample_0.input.jpg": encoded(n, "JPEG"), "sample_0.output.cls": b"%d" % n}
        write_tar(f"served/run+1/{name}", sample)
    pattern = f"{server.url}/run+1/serial_{{00000..99999}}.tar"
    data = opened(f"{pattern}?sig=S")
    ((segment, taken),) = plan.steps(data, 0, 8)
    loaded = Loader(Preprocessing(), (12, 12)).load(segment, segment.picks(taken))
    assert (loaded.keys, loaded.labels, loaded.shards) == (["sample_0"] * 3, [0, 1, 2], names)
    assert data.samples["d"].range_ends == [(pattern, "serial_00002.tar", 3)]
    # Stored runs that took only the first samples have a digest of every URL in the range.
    every = "".join(f"{server.url}/run+1/serial_{n:05}.tar" for n in range(100_000))
    assert data.samples["d"].digest == hashlib.sha256(every.encode()).hexdigest()


def test_a_gap_in_an_open_range_is_refused(server):
    os.remove("served/2.tar")
    with pytest.raises(streamtta.InputError, match=r"2\.tar: .*404.*though 3\.tar is there"):
        opened(f"{server.url}/{{0..9999}}.tar")


@pytest.mark.parametrize(
    "pattern",
    [
        "http://me:SECRET@HOST/9.tar?sig=SECRET",
        "http://me:SECRET@HOST/none?sig=SECRET",
        "http://me:SECRET@HOST/x*.tar?sig=SECRET",
        "http://me:SECRET@HOST/x{0..9999}.tar?sig=SECRET",
        "http://me:SECRET@HOST/{0..3.tar?sig=SECRET",
        "http://me:SECRET@HOST/{0..999999}.tar?sig=SECRET",
        "http://me:SECRET/x@HOST/0.tar",
        "http://me:SECRET?x@HOST/0.tar",
        "http://me:SECRET@[HOST/0.tar?sig=SECRET",
        "http:/me:SECRET@HOST/0.tar?sig=SECRET",
        "htp://me:SECRET@HOST/0.tar?sig=SECRET",
        "me:SECRET@HOST/0.tar?sig=SECRET",
        "HOST/0.tar?sig=SECRET",
        "pipe:curl -H 'Token: SECRET' HOST/0.tar",
    ],
)
def test_no_error_shows_a_secret(server, pattern):
    pattern = pattern.replace("HOST", server.url.removeprefix("http://"))
    with pytest.raises(streamtta.InputError) as caught:
        Samples([pattern], ".")._shards[0].open()
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_the_cache_is_private_and_holds_no_secret(server, scenario):
    url = server.url.replace("://", "://me:SECRET@")
    streamtta.run(scenario | streaming(f"{url}?sig=SECRET") | {"learners": ["source", "bn"]}, "out")
    paths = [path for path in Path("cache").rglob("*") if path.suffix != ".lock"]
    assert {".tar", ".npy", ".pixels"} <= {path.suffix for path in paths}
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600, 0o700}
    assert "SECRET" not in str(paths)
    assert not any(b"SECRET" in path.read_bytes() for path in paths if path.is_file())


def test_a_run_resumes_on_a_renewed_signature_and_refuses_other_bytes(server, scenario):
    write_domain("served/v2", 96, seed=1)
    first = streamtta.run(scenario | streaming(server.shards + "?secret=1"), "out").steps()
    assert streamtta.run(scenario | streaming(server.shards + "?secret=2"), "out").steps() == first
    assert "secret" not in Path("out/source/seed-0/run.json").read_text()
    with pytest.raises(streamtta.InputError, match="the stream's remote data"):
        streamtta.run(scenario | streaming(server.shards + "?v=2"), "out")


def test_a_run_that_waits_for_a_stalled_download_saves_and_stops(server, scenario, monkeypatch):
    def interrupt_once_waiting(recorder, outcome):
        add(recorder, outcome)
        if outcome.task.step == 19:  # The next batch is the first of the stalled shard.
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()

    scenario |= streaming(server.shards)
    add, server.stalls = Recorder.add, "5.tar"
    monkeypatch.setattr(StreamData, "content_fingerprints", {})
    monkeypatch.setattr("streamtta.launch.run.refuse_permuted_labels", lambda *_: None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "add", interrupt_once_waiting)
        streamtta.run(scenario | {"workers": 0}, "out")
    assert Path("out/source/seed-0/state.pt").exists()
    assert not list(Path("cache").rglob("*.partial"))
    server.stalls = None
    assert len(streamtta.run(scenario, "out").predictions()) == 96


def test_selecting_from_a_remote_log_fetches_no_shard_before_its_rows(server):
    write("0.png", encoded()), write("1.png", encoded(1))
    streamtta.pack(write("log.csv", "path,camera\n0.png,a\n1.png,b"), "served/log", shard_size=1)
    scenario = streaming(f"{server.url}/log")
    scenario["stream"]["domains"]["d"]["where"] = {"camera": "b"}
    assert [batch.keys for batch in streamtta.batches(scenario)] == [["1"]]
    assert "shard-000000" not in str(server.requested)


def test_remote_labels_that_look_permuted_stop_the_run(server):
    with tarfile.open(bundled.DATA / "fashion-mnist/shard-000000.tar") as tar:
        members = {each.name: tar.extractfile(each).read() for each in tar.getmembers()[:640]}
    shifted = {name: b"%d" % ((int(members[name]) + 1) % 10) for name in members if "cls" in name}
    write_tar("served/shifted/0.tar", members | shifted)
    model = {"checkpoint": "bundled:fashion-mnist/model.pt"}
    scenario = streaming(f"{server.url}/shifted/0.tar") | {"model": model, "learners": "source"}
    with pytest.raises(streamtta.InputError, match="the labels look permuted"):
        streamtta.run(scenario)
