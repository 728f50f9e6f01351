"""This module makes single requests to web servers and object stores, and classifies failures.

Retries, cancellation and the cache are in `download.py`.
"""

import base64
import errno
import re
import socket
import string
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from html.parser import HTMLParser
from http.client import HTTPResponse
from typing import Any, NamedTuple, TypeVar
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import Request, build_opener

from streamtta.errors import InputError
from streamtta.shards.urls import Location, redact

WEB_SCHEMES = ("https", "http")
# fsspec knows many more schemes, but some of them run commands or read local files.
_STORE_SCHEMES = ("s3", "gs", "hf")
STALL_SECONDS = 60.0
_BLOCK_BYTES = 1 << 20
# An object's version is the first of these keys that it has. Composite objects on gs lack md5Hash.
_VERSION_KEYS = ("ETag", "md5Hash", "generation", "blob_id", "xet_hash")

T = TypeVar("T")

_filesystems: dict[tuple[str, bool], Any] = {}
"""These are the file systems used so far. Each of them caches what it has listed."""


class Stamp(NamedTuple):
    """A stamp identifies a version of a remote file by its metadata, without a download.

    Its `repr` is part of a cached shard's name, so renaming anything here empties users' caches.
    """

    size: int | None = None
    etag: str | None = None
    date: str | None = None


class MissingError(InputError):
    """The file is not there, or the server refuses it."""


class RefusedError(MissingError):
    """The server refuses the file. A bucket that forbids listing also refuses absent files."""


class TransientError(InputError):
    """A request failed, but may succeed if it is tried again."""

    retry_after = 0.0
    """The server asks us to wait for this many seconds."""


class UnreachableError(TransientError):
    """No answer came from the server."""

    was_slow = False
    """This is true if the request took long to fail, as it does behind a firewall."""


def check_url(url: Location) -> None:
    """Refuse a malformed URL. The libraries' own messages would quote parts of its password."""
    schemes = WEB_SCHEMES + _STORE_SCHEMES
    if url.scheme not in schemes:
        raise InputError(
            f"cannot read {url!r}: a URL is one of {', '.join(schemes)}, followed by `://`. "
            "If it is a path, start it with `./`"
        )
    try:
        parts = urlsplit(url.with_secrets)
        is_valid = bool(parts.hostname) and (url.scheme in _STORE_SCHEMES or parts.port != 0)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"cannot read {url!r}: its host or port is malformed. In a password, write / ? # as "
            "%2F %3F %23"
        )
    if url.scheme in _STORE_SCHEMES and ("@" in parts.netloc or "::" in url.with_secrets):
        raise InputError(
            f"cannot read {url!r}: a store's URL holds no login and no `::`. Give credentials as "
            "for the store's own tools"
        )


def request_version(url: Location) -> Stamp:
    if url.scheme in _STORE_SCHEMES:
        return _version_of_object(_on_store(url, lambda store, path: store.info(path)))
    # A URL that is signed for GET refuses HEAD, so this asks for the first byte.
    with _request(url, Range="bytes=0-0") as response:
        return _version_of_response(response)


def read_blocks(url: Location, expected: Stamp | None = None) -> Iterator[bytes]:
    """Yield a file's bytes. Raise an error if the file no longer has the `expected` version."""
    is_object = url.scheme in _STORE_SCHEMES
    file: Any = _on_store(url, lambda store, path: store.open(path)) if is_object else _request(url)
    with file:
        found = _version_of_object(file.details) if is_object else _version_of_response(file)
        if expected and _versions_differ(expected, found):
            raise InputError(f"{url} was replaced while it was in use; start again")
        size = 0
        while block := file.read(_BLOCK_BYTES):
            size += len(block)
            yield block
    if size < (found.size or (expected and expected.size) or 0):
        raise OSError("it arrived cut short")


def list_folder(folder: Location) -> list[str]:
    """Return the names in a folder. Those of subfolders end in a slash."""
    if folder.scheme in _STORE_SCHEMES:
        return _on_store(folder, _names_in_store)
    links = _LinkParser()
    with _request(folder / "") as response:
        if response.headers.get("Content-Type", "text/html").startswith("text/html"):
            links.feed(response.read().decode(errors="replace"))
    # A web server lists a folder as a page of links. Only those into the folder itself count.
    here = urlsplit((folder / "").address).path
    names = []
    for path in (urlsplit(urljoin(here, link)).path for link in links.targets):
        parent, _, name = path.removesuffix("/").rpartition("/")
        if name and unquote(f"{parent}/") == unquote(here):
            names.append(f"{name}/" if path.endswith("/") else name)
    return list(dict.fromkeys(names))


def forget_listings() -> None:
    """Clear fsspec's cached listings, so that a long-lived process sees replaced objects."""
    for filesystem in list(_filesystems.values()):
        filesystem.invalidate_cache()


def classify_error(url: Location, error: Exception) -> InputError:
    """Turn any library's error into one of ours, whose message has none of the URL's secrets."""
    message = f"cannot fetch {url}: {_reason(url, error)}"
    response = getattr(error, "response", None)
    # urllib and gcsfs give the status as `code`, and Hugging Face gives it with the response.
    status = getattr(error, "code", None) or getattr(response, "status_code", None)
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return MissingError(message)
    # s3fs raises PermissionError for status 403, and gcsfs a plain OSError.
    is_forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    if status in (400, 401, 403) or is_forbidden:
        return RefusedError(message)
    if not status and any(map(_is_lost_connection, _causes(error))):
        unreachable = UnreachableError(message)
        timed_out = any(isinstance(cause, TimeoutError) for cause in _causes(error))
        # The stores' libraries retry by themselves, so they are always slow to fail.
        unreachable.was_slow = timed_out or url.scheme in _STORE_SCHEMES
        return unreachable
    transient = TransientError(message)
    transient.retry_after = _retry_after(getattr(response or error, "headers", None) or {})
    return transient


def _request(url: Location, **headers: str) -> HTTPResponse:
    parts = urlsplit(url.with_secrets)
    login, _, host = parts.netloc.rpartition("@")
    address = parts._replace(netloc=host).geturl()
    # Quote spaces, non-ASCII letters and any stray `%`, but leave what is already quoted.
    address = quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", address), safe=string.punctuation)
    request = Request(address, headers={"User-Agent": "streamtta", **headers})
    if login:
        encoded = base64.b64encode(unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    # A new opener reads the proxy variables. The timeout applies to each read.
    return build_opener().open(request, timeout=STALL_SECONDS)


def _version_of_response(response: HTTPResponse) -> Stamp:
    headers = response.headers
    size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    return Stamp(int(size) if size.isdigit() else None, headers["ETag"], headers["Last-Modified"])


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def _on_store(url: Location, action: Callable[[Any, str], T], anonymous: bool = False) -> T:
    """Call `action` with the URL's file system and its path there."""
    import fsspec

    try:
        options = {"anon": True} if anonymous else {}
        filesystem, path = fsspec.url_to_fs(url.with_secrets, **options)
        _filesystems[url.scheme, anonymous] = filesystem
        return action(filesystem, path)
    except ImportError as error:
        raise InputError(f"cannot read {url}: {error}") from None
    except Exception as error:
        # Unlike the other libraries, s3fs reads a public bucket only if it is told to.
        if anonymous or type(error).__name__ != "NoCredentialsError":
            raise
    return _on_store(url, action, anonymous=True)


def _version_of_object(info: Mapping[str, Any]) -> Stamp:
    etag = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    return Stamp(info.get("size"), etag)


def _names_in_store(store: Any, folder: str) -> list[str]:
    names = []
    for entry in store.ls(folder, detail=True):
        path = entry["name"].rstrip("/")
        if path != folder.rstrip("/"):
            name = path.rpartition("/")[2]
            names.append(f"{name}/" if entry["type"] == "directory" else name)
    return names


def _versions_differ(one: Stamp, other: Stamp) -> bool:
    """Compare sizes and ETags where both have them. Mirrors may give a file different dates."""
    if one.size and other.size and one.size != other.size:
        return True
    if not (one.etag and other.etag):
        return False
    return one.etag.removeprefix("W/") != other.etag.removeprefix("W/")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _is_lost_connection(error: BaseException) -> bool:
    """Return whether this is a network error. Each library wraps those in classes of its own."""
    if isinstance(error, URLError):
        return not isinstance(error, HTTPError)
    no_route = getattr(error, "errno", None) in (errno.ENETUNREACH, errno.EHOSTUNREACH)
    return no_route or isinstance(error, ConnectionError | TimeoutError | socket.gaierror)


def _reason(url: Location, error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"nothing arrived for {STALL_SECONDS:g} s"
    # A bare FileNotFoundError gives only the path. If it has a cause, it may advise logging in.
    if isinstance(error, FileNotFoundError) and not error.__cause__:
        return "there is no such file"
    return redact(str(error).replace(url.query, "")) or type(error).__name__


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds to wait. The header `Retry-After` gives a number of them or a date."""
    value = headers.get("Retry-After", "").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    return mktime_tz(date) - time.time() if (date := parsedate_tz(value)) else 0
