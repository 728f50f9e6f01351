"""These functions write small sources for `pack`, and read back what it wrote."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import encoded, write

import streamtta
from streamtta.shards.samples import Samples

NOT_UTF8 = "th\udce9"
"""Python reads a file name like this if it is `thé` in Latin-1."""


def write_images(*paths):
    """Write a different image to each path. The image at position n is `encoded(n)`."""
    for seed, path in enumerate(paths):
        write(path, encoded(seed))


def write_table(path, labels, names=None, **columns):
    """Write a Parquet file of images as Hugging Face does, with `names` as its declared classes."""
    images = [{"bytes": encoded(n), "path": f"{n}.png"} for n in range(len(labels))]
    features = {"label": {"names": names}} if names else {}
    table = pa.table({"image": images, "label": labels, **columns})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), write(path, b""))
    return path


def pack_log(text, out="out", **options):
    streamtta.pack(write("log.csv", text), out, **options)
    return samples_in(out)


def samples_in(pattern):
    return Samples([pattern], ".")


def contents(pattern):
    """Return each sample's key, label and encoded image."""
    samples = samples_in(pattern)
    return [samples.read(number)[:3] for number in range(len(samples))]


def labels_by_key(pattern):
    return {key: label for key, label, _ in contents(pattern)}


def played(folder="out"):
    """Return the batches of a packed folder's stream file, in stored order."""
    stream = {"stream": f"{folder}/stream.yaml"}
    return list(streamtta.batches(stream, overrides={"stream.order": "stored"}))
