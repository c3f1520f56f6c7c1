"""Others' error text, made fit to store and to log."""

import re

MAX_ERROR_TEXT = 300  # characters
_MAX_SCANNED = 4 * MAX_ERROR_TEXT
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
