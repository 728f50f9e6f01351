import json
from pathlib import Path

import pytest

from streamtta import InputError
from streamtta.shards.manifest import Manifest, parse_manifest

FIRST = {"format": 1, "classes": ["a"], "shards": {"0.tar": 3}}
SECOND = FIRST | {"format": 2, "unlabelled": {"0.tar": 1}, "pixel_range": [0, 4095]}


@pytest.mark.parametrize(
    ("stored", "later_fields"),
    [
        (FIRST, ({}, None, False)),
        (SECOND, ({"0.tar": 1}, (0, 4095), False)),
        (SECOND | {"format": 3, "log": True}, ({"0.tar": 1}, (0, 4095), True)),
    ],
)
def test_each_format_is_read_and_written_back_in_the_current_one(stored, later_fields):
    manifest = parse_manifest(json.dumps(stored), "here")
    assert manifest == Manifest(("a",), {"0.tar": 3}, *later_fields, has_fixed_numbering=None)
    manifest.write(Path())
    written = Path("streamtta.json").read_bytes()
    assert (json.loads(written)["format"], parse_manifest(written, "here")) == (4, manifest)


@pytest.mark.parametrize(("stored", "message"), [('{"format": 5}', "upgrade"), ("[]", "damaged")])
def test_a_manifest_that_cannot_be_read_is_refused(stored, message):
    with pytest.raises(InputError, match=message):
        parse_manifest(stored, "here")
