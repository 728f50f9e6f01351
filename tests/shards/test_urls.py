import pickle

import pytest

from streamtta.settings import OneOrMore, Settings
from streamtta.shards.urls import WITHOUT_SECRETS, Location, redact

SIGNED = "http://me:PW@host/a.tar?sig=S"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (SIGNED, "http://host/a.tar"),
        ("https://TOKEN@host:8000/a.tar?to=a@b&sig=S", "https://host:8000/a.tar"),
        ("http://me:P/W@host/a.tar", "http://host/a.tar"),
        ("http://me:P@W/X@host/a.tar", "http://host/a.tar"),
        ("http://me:P#W@host/a.tar", "http://host/a.tar"),
        ("http://me:P?W@host/a.tar", "http://..."),
        ("http://me:PW@[::1/a.tar?sig=S", "http://[::1/a.tar"),
        ("http:/me:PW@host/a.tar?sig=S", "http:/host/a.tar"),
        ("http//me:PW@host/a.tar?sig=S", "http//host/a.tar"),
        (" HTP://me:PW@host/{0..3.tar?sig=S", " HTP://host/{0..3.tar"),
        ("me:PW@host/a.tar?sig=S", "host/a.tar"),
        ("pipe:curl https://me:PW@host/a.tar?sig=S", "pipe:curl https://host/a.tar"),
        ("a.tar?sig=S", "a.tar"),
    ],
)
def test_the_text_of_a_url_has_no_secret(given, shown):
    url = Location(given)
    assert (f"{url}", repr([url])) == (shown, repr([shown]))
    assert url.with_secrets == given


@pytest.mark.parametrize(
    "text", ["hf://datasets/a/b@main/0.tar", "http://[::1]:80/a@b", "/data/cam:1@night/?.tar"]
)
def test_a_location_without_secrets_is_shown_whole(text):
    assert str(Location(text)) == text


class Source(Settings):
    shards: OneOrMore[Location]


def test_a_setting_keeps_its_secrets_unless_asked():
    source = Source(shards=SIGNED)
    assert source.model_dump(mode="json") == {"shards": [SIGNED]}
    assert source.model_dump(mode="json", context=WITHOUT_SECRETS) == {
        "shards": ["http://host/a.tar"]
    }
    assert Source(**source.model_dump()) == pickle.loads(pickle.dumps(source)) == source
    assert source != Source(shards="http://host/a.tar")
    assert {"type": "string"} in Source.model_json_schema()["properties"]["shards"]["anyOf"]


def test_urls_in_a_message_are_redacted():
    assert redact(f"403 for '{SIGNED}'. Why?") == "403 for 'http://host/a.tar'. Why?"
