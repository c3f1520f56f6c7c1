"""Request headers, whose values may be secrets: checking them, and hiding their echoes."""

import re
from collections.abc import Iterable, Mapping

from spillq import ConfigError
from spillq._delivery.scrubbing import scrub

_SHORTEST_SECRET = 6
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\xa0-\xff]*")
_PUBLIC_HEADERS = {"content-type", "content-encoding", "content-length", "user-agent"}


def is_header_value(value: object) -> bool:
    return isinstance(value, str) and bool(_HEADER_VALUE.fullmatch(value))


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers with lower-case names. An error never shows a value, which may be a secret."""
    if not isinstance(headers, Mapping):
        raise ConfigError(f"headers must map names to values, and cannot be a {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise ConfigError("a header name must be one word of letters, digits and hyphens, with no colon")
        if not is_header_value(value):
            raise ConfigError(f"the value of the header {name} must be one line of printable Latin-1 text")
    return {name.lower(): value.strip() for name, value in headers.items()}


def masked(answer: bytes, sent: Iterable[tuple[str, str]]) -> bytes:
    """Blank out what a server echoed of our headers, since its answer may be stored. Lengths are kept."""
    for name, value in sent:
        if name not in _PUBLIC_HEADERS:
            for word in value.encode().split():
                if len(word) >= _SHORTEST_SECRET:
                    answer = answer.replace(word, b"*" * len(word))
    return answer


def masked_text(answer: str, sent: Iterable[tuple[str, str]]) -> str:
    """A server's message, fit to store and to log."""
    return scrub(masked(answer.encode(), sent).decode(errors="replace"))
