"""The pixel cache saves decoding, and never serves pixels that were made differently."""

import errno
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_domain

import streamtta
from streamtta.stream import pixel_cache
from streamtta.vision import render

FILE_BYTES = 8 * (8 + 12 * 12 * 3)


@pytest.fixture(autouse=True)
def small_cache(in_a_fresh_folder, monkeypatch):
    """The 20 samples of the domain `d` fill three files of this cache."""
    monkeypatch.setenv("STREAMTTA_CACHE", "cache")
    monkeypatch.setattr(pixel_cache, "_FILE_SAMPLES", 8)
    write_domain("d", 20)


@pytest.fixture
def decoded(monkeypatch):
    """Return a list that grows by one for each decoded image. A run's label check is skipped."""
    monkeypatch.setattr("streamtta.launch.run.refuse_permuted_labels", lambda *_: None)
    decode, decoded = render.decode, []
    monkeypatch.setattr(render, "decode", lambda *given: decoded.append(1) or decode(*given))
    return decoded


@pytest.fixture
def play(decoded):
    """Return a function that gives a stream's pixels, and how many images it had to decode."""

    def play(seed=0, domain=(), **settings):
        domains = {"d": {"shards": "d", "corrupt": "gaussian_noise", **dict(domain)}}
        scenario = {"stream": {"domains": domains, "sequence": ["d"]}, "workers": 0, **settings}
        decoded.clear()
        batches = list(streamtta.batches(scenario, seed=seed))
        return torch.cat([batch.images for batch in batches]).tolist(), len(decoded)

    return play


def files():
    return sorted(Path("cache/pixels").glob("*"))


def test_a_stream_is_decoded_once_at_any_batch_size(play):
    pixels, decoded = play(batch_size=6)
    assert decoded == 20
    assert play(batch_size=7) == (pixels, 0)


def test_later_learners_epochs_and_probes_decode_nothing_again(scenario, decoded):
    more = {"learners": ["source", "bn"], "epochs": 2, "probes": {"domains": ["c"]}, "workers": 0}
    streamtta.run(scenario | more, "out")
    assert len(decoded) == 40 + 25 + 60


def test_each_seed_is_decoded_once_if_the_cache_holds_only_one(scenario, decoded, monkeypatch):
    monkeypatch.setenv("STREAMTTA_CACHE_GB", str(9.5 * FILE_BYTES / 1e9))
    streamtta.run(scenario | {"learners": ["source", "bn"], "seeds": [0, 1], "workers": 0}, "out")
    assert len(decoded) == 2 * (40 + 25)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"domain": {"severity": 2}},
        {"domain": {"corrupt": "fog"}},
        {"model": {"resize": 12, "interpolation": "bicubic"}},
        "files",
        "code",
    ],
    ids=str,
)
def test_nothing_is_served_after_a_change(play, change, monkeypatch):
    play()
    if change == "files":
        write_domain("d", 20, seed=1)
    elif change == "code":
        monkeypatch.setattr("streamtta.stream.loader.renderer_version", lambda: "later")
    assert play(**change if isinstance(change, dict) else {})[1] == 20


def test_the_digest_of_the_code_covers_every_module_that_rendering_imports():
    package = Path(streamtta.__file__).parent
    sources = "".join((package / name).read_text() for name in render._SOURCE_FILES)
    modules = set(re.findall(r"from streamtta\.(\S+) import", sources)) - {"errors"}
    assert {f"{module.replace('.', '/')}.py" for module in modules} <= set(render._SOURCE_FILES)


def test_an_entry_is_missing_if_its_input_checksum_changed():
    cache, images = pixel_cache.PixelCache("stream", (2, 2)), np.ones((2, 2, 2, 3), np.uint8)
    cache.write([(7, 1), (8, 2)], images, [0, 1])
    assert cache.read([(7, 3), (8, 2)], images) == [0]


def test_half_written_entries_are_rendered_again(play):
    pixels, _ = play()
    cut, holed, _ = files()
    cut.write_bytes(cut.read_bytes()[:-1000])
    holed.write_bytes(holed.read_bytes()[:-100] + bytes(100))
    assert play() == (pixels, 3 + 1)
    assert play() == (pixels, 0)


def test_a_full_cache_keeps_a_streams_start_and_evicts_older_streams(play, monkeypatch):
    monkeypatch.setenv("STREAMTTA_CACHE_GB", str(2.5 * FILE_BYTES / 1e9))
    for seed in 0, 1:
        pixels, _ = play(seed)
        assert play(seed) == (pixels, 4)
        assert [file.stat().st_size for file in files()] == [FILE_BYTES] * 2


@pytest.mark.parametrize("trouble", ["no limit left", "disk", "quota", "no folder"])
def test_a_cache_that_cannot_be_written_changes_nothing(play, trouble, monkeypatch):
    expected = play()
    shutil.rmtree("cache/pixels")

    def over_quota(path, mode):
        if mode != "rb":
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return open(path, mode)

    if trouble == "no limit left":
        monkeypatch.setenv("STREAMTTA_CACHE_GB", "0")
    elif trouble == "disk":
        nearly_full = shutil.disk_usage(".")._replace(total=1e12, free=1e9)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    elif trouble == "quota":
        monkeypatch.setattr(pixel_cache, "open", over_quota, raising=False)
    else:
        Path("cache/pixels").touch()
    assert play() == play() == expected
    assert not files()


def test_an_unreadable_image_stays_unreadable(play):
    write_domain("d", 20, broken={5})
    pixels, _ = play(skip_unreadable=True)
    assert len(pixels) == 19
    assert play(skip_unreadable=True) == (pixels, 1)
    with pytest.raises(streamtta.InputError, match=r"'00005' of .* is unreadable"):
        play()
