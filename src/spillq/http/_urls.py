"""URLs, which may hold credentials: checking them, and sending those as a header."""

from base64 import b64encode
from urllib.parse import unquote_to_bytes

from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

from spillq import ConfigError
from spillq._delivery.scrubbing import scrub


def checked_url(name: str, url: str, other_schemes: tuple[str, ...] = ()) -> Url:
    try:
        parsed = parse_url(url)
    except LocationParseError, TypeError:
        parsed = Url()
    if parsed.scheme not in ("http", "https", *other_schemes) or not parsed.host:
        shown = scrub(url).rpartition("@")[2]
        raise ConfigError(f"{name} cannot be {shown!r}: expected a URL like https://host:port/path")
    return parsed


def credentials_in(url: Url) -> tuple[bytes, bytes]:
    user, _, password = (url.auth or "").partition(":")
    return unquote_to_bytes(user), unquote_to_bytes(password)


def basic_auth(header: str, url: Url) -> dict[str, str]:
    return {header: "Basic " + b64encode(b":".join(credentials_in(url))).decode()} if url.auth else {}
