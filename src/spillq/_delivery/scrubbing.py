"""Others' error text, made fit to store and to log."""

import re
from collections.abc import Mapping
from itertools import islice

MAX_ERROR_TEXT = 300  # characters
_MAX_SCANNED = 4 * MAX_ERROR_TEXT
_MOST_ATTRS, _LONGEST_ATTR = 8, 64
_SECRET_NAME = r"(?:passw(?:or)?d|pwd|secret|token|api[-_]?key|access[-_]?key|credentials?|signature)"
_SCRUBS = (
    # The second branch is for credentials whose "@" lies beyond what is scanned.
    (r"(?<=://)(?:[^\s/]*@|[^\s/@:]*:[^\s?#]*@|[^\s/]{256,}$)", ""),
    (r"(?<=[^\s?])\?[^\s)>]*[^\s)>'\",;:]", ""),
    (r"(?i)\b(bearer|basic(?= \S{8}))\s+[^\s'\"]+", r"\1 ***"),
    (r"(?i)((?:authorization|cookie)['\"]?\s*[:=]\s*b?['\"]?)[^'\"\r\n]+", r"\1***"),
    (rf"(?i)({_SECRET_NAME}['\"]?\s*[:=]\s*)(?:b?'[^']*'?|b?\"[^\"]*\"?|[^\s,;&)}}]+)", r"\1***"),
)


def scrub(text: object) -> str:
    """One short printable line, without URL queries and credentials, that is fit to store and to log."""
    try:
        line = str(text)[:_MAX_SCANNED]
    except Exception:
        return f"<unprintable {type(text).__name__}>"
    for pattern, replacement in _SCRUBS:
        line = re.sub(pattern, replacement, line)
    line = "".join(char if char.isprintable() else "?" for char in " ".join(line.split()))
    return line if len(line) <= MAX_ERROR_TEXT else line[: MAX_ERROR_TEXT - 3] + "..."


def describe(error: BaseException) -> str:
    return scrub(f"{type(error).__name__}: {scrub(error)}".removesuffix(": "))


def shown_attrs(attrs: Mapping[str, str]) -> dict[str, str]:
    """Attrs that are fit for a report or a metric's label: few, short, printable and without secrets."""
    return {
        scrub(name)[:_LONGEST_ATTR]: "***"
        if re.search(f"(?i){_SECRET_NAME}", name)
        else scrub(value)[:_LONGEST_ATTR]
        for name, value in islice(attrs.items(), _MOST_ATTRS)
    }


def attrs_text(attrs: Mapping[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in shown_attrs(attrs).items())
