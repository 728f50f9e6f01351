"""This module keeps a URL's secrets, which are its login and query, out of messages and results."""

import re
from typing import Any

from pydantic_core import core_schema

WITHOUT_SECRETS = {"secrets": False}
"""With this as its `context`, `model_dump(mode="json")` leaves out logins and queries."""

# These patterns also match mistyped URLs, whose secrets are just as real.
_SCHEME = re.compile(r"[^/?@]*:/{2,}|\s*(?:https?|s3|gs|hf):[/\\]*|\s*https?//", re.IGNORECASE)
_LOGIN_WITHOUT_SCHEME = re.compile(r"[a-zA-Z][\w.-]*:[^/]+@[\w.-]+(:\d+)?/")
_HOST = re.compile(r"(\[[\da-fA-F:.]*\]|[^:]*)(:\d*)?")
_QUERY_OF_A_PATH = re.compile(r"(?:(?<=\.tar)\?.|\?[\w-]+=).*", re.DOTALL)


class Location:
    """A location is a path or a URL. Its `str` and `repr` have no login and no query.

    A setting can have this type. Dumps and pickles keep the login and the query, because URLs that
    differ only in their query may name different data.
    """

    # This is not a dataclass, because pydantic and `asdict` would expose a dataclass's field.
    def __init__(self, text: "str | Location") -> None:
        self.with_secrets: str = text.with_secrets if isinstance(text, Location) else text
        """This is the text as it was given. Use it only for requests and for private files."""
        self.is_url = is_url(self.with_secrets)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self.with_secrets == other.with_secrets

    def __hash__(self) -> int:
        return hash(self.with_secrets)

    def __str__(self) -> str:
        return strip_secrets(self.with_secrets)

    def __repr__(self) -> str:
        return repr(str(self))

    @property
    def scheme(self) -> str:
        return self.with_secrets.partition("://")[0] if self.is_url else ""

    @property
    def address(self) -> str:
        """The address is the text before the query. It keeps the login, so do not show it."""
        return self.with_secrets.partition("?")[0] if self.is_url else self.with_secrets

    @property
    def query(self) -> str:
        """The query includes its `?`. It is empty for a path."""
        return self.with_secrets.removeprefix(self.address)

    @property
    def name(self) -> str:
        return (str(self) if self.is_url else self.with_secrets).rpartition("/")[2]

    @property
    def folder(self) -> "Location":
        return Location((self.address.rpartition("/")[0] or "/") + self.query)

    def __truediv__(self, name: str) -> "Location":
        """Return a file in this folder. It inherits the folder's query, which may be a token."""
        return Location(f"{self.address.rstrip('/')}/{name}{'' if '?' in name else self.query}")

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        def dump(value: Location, info: core_schema.SerializationInfo) -> Location | str:
            if not info.mode_is_json():
                return value
            return str(value) if info.context == WITHOUT_SECRETS else value.with_secrets

        return core_schema.no_info_wrap_validator_function(
            lambda value, as_text: value if isinstance(value, cls) else cls(as_text(value)),
            core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(dump, info_arg=True),
        )


def is_url(text: str) -> bool:
    """Return whether the text is meant as a URL, even if it is malformed."""
    return bool(_SCHEME.match(text) or _LOGIN_WITHOUT_SCHEME.match(text))


def strip_secrets(text: str) -> str:
    """Remove the login and the query from a URL. Other text loses only what looks like a query."""
    if not is_url(text):
        return _QUERY_OF_A_PATH.sub("", text)
    scheme = found[0] if (found := _SCHEME.match(text)) else ""
    rest = text.removeprefix(scheme)
    address = rest.partition("?")[0]
    login, _, host = address.partition("/")[0].rpartition("@")
    if not login and _HOST.fullmatch(host):
        return scheme + address  # A later `@` belongs to the path, as in `hf://name@revision`.
    if not login and "@" in rest.removeprefix(address):
        return f"{scheme}..."  # The `?` may be in the password, or the `@` in the query.
    return scheme + address.rpartition("@")[2]


def redact(message: str) -> str:
    """Remove the secrets from each URL in a longer text, such as a library's error."""
    return re.sub(r"""[\w+]+:/[^\s'"]+""", lambda url: strip_secrets(url[0]), message)
