"""These benchmarks measure what must stay cheap as streams and data grow."""

import io
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

import streamtta
from benchmarks.common import peak_gb, write_photos
from streamtta.bundled import DATA
from streamtta.store.folder import find_runs
from streamtta.store.tables import SCHEMAS, PartWriter

_DOMAIN_SIZE = 10_000
_STEPS_TO_FILL = 16_384 // 64  # CNG-SFDA's queues are full after this many batches.


def _long_scenario(samples: int, learner: str = "source") -> dict[str, object]:
    domains = {"clean": {"shards": str(DATA / "fashion-mnist")}}
    return {
        "stream": {
            "domains": domains,
            "sequence": {"domain": "clean", "repeat": samples // _DOMAIN_SIZE},
        },
        "model": {"checkpoint": str(DATA / "fashion-mnist/model.pt")},
        "learners": learner,
    }


def long_run(samples: int) -> str:
    results = streamtta.run(_long_scenario(samples), f"out-{samples}", progress=False)
    peak, seconds = peak_gb(), results.steps()["seconds"].to_numpy().sum()
    return f"{samples:,} samples: {1e6 * seconds / samples:.0f} µs a sample, peak {peak:.3f} GB"


def time_late() -> str:
    results = streamtta.run(_long_scenario(100_000, "cng-sfda"), "out", progress=False)
    milliseconds = 1000 * results.steps()["seconds"].to_numpy()
    early, late = milliseconds[_STEPS_TO_FILL : 2 * _STEPS_TO_FILL], milliseconds[-_STEPS_TO_FILL:]
    return (
        f"a cng-sfda step: {early.mean():.0f} ms once the queues are full, "
        f"{late.mean():.0f} ms at 100,000 samples"
    )


def write_long_run(count: int) -> None:
    """Repeat the rows of a real run until its folder has `count` predictions."""
    results = streamtta.run(_long_scenario(_DOMAIN_SIZE), "out", progress=False)
    (run,) = find_runs(Path("out"))
    for name, table in {"predictions": results.predictions(), "steps": results.steps()}.items():
        table = table.select(SCHEMAS[name].names)
        writer = PartWriter(run.folder / name, SCHEMAS[name], 0)
        for part in range(count // _DOMAIN_SIZE):
            columns = dict(zip(table.column_names, table.columns, strict=True))
            columns["position"] = table["position"].to_numpy() + part * _DOMAIN_SIZE
            columns["segment"] = np.full(len(table), part // 10, np.int32)
            writer.write(part, pa.table(columns))
        run.record.rows[name] = run.count_rows(name)
    run.record.write(run.folder)


def plot() -> str:
    start = time.perf_counter()
    streamtta.plot("out", "error.png")
    return f"plot of 10 million rows: {time.perf_counter() - start:.1f} s, peak {peak_gb():.2f} GB"


def time_plan() -> str:
    """Time the first batch of streams of 10 million rows, made from one shard of 10,000."""
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "PNG")
    with tarfile.open("0.tar", "w") as tar:
        for number in range(_DOMAIN_SIZE):
            for kind, data in {"png": image.getvalue(), "cls": b"%d" % (number % 10)}.items():
                member = tarfile.TarInfo(f"{number}.{kind}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    streams = {
        "indexing": (["0.tar"], 1),
        "1,000 repeats": (["0.tar"], 1000),
        "one shuffled segment": (["0.tar"] * 1000, 1),
    }
    lines = []
    for name, (shards, repeat) in streams.items():
        stream = {
            "domains": {"d": {"shards": shards}},
            "sequence": {"domain": "d", "repeat": repeat},
        }
        start = time.perf_counter()
        next(streamtta.batches({"stream": stream}))
        seconds = time.perf_counter() - start
        lines.append(f"first batch of 10 million, {name}: {seconds:.2f} s, peak {peak_gb():.2f} GB")
    return "\n".join(lines[1:])


def time_pack() -> str:
    write_photos(Path("photos"), 10_000)
    start = time.perf_counter()
    subprocess.run(["tar", "cf", "photos.tar", "photos"], check=True)
    for path in Path("photos").rglob("*.jpg"):
        Image.open(path).load()
    floor, seconds = time.perf_counter() - start, _command("pack", "photos", "--out", "shards")
    return f"pack of 10,000 JPEGs: {seconds:.1f} s, {seconds / floor:.2f} x tar and one decode"


def time_help() -> str:
    return f"--help: {min(_command('--help') for _ in range(5)):.2f} s"


def _command(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "streamtta", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start
