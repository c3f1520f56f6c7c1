"""The name under which an exporter keeps its backlog in the state directory."""

import hashlib
import os
import sys
from urllib.parse import quote

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector

_LONGEST_NAME = 200


def directory_name() -> str:
    service = str(OTELResourceDetector().detect().attributes.get(SERVICE_NAME, ""))
    # Unnamed programs must not share a directory: one would send the other's backlog to its own receiver.
    name = quote(service, safe="", errors="replace") or f"unknown_service-{_digest(_program())}"
    if len(name) > _LONGEST_NAME or not name.strip("."):
        name = f"{name[:_LONGEST_NAME]}-{_digest(service)}"
    return name


def _program() -> str:
    words = [word for word in sys.orig_argv[1:] if not word.startswith("-")]
    return os.path.abspath(words[0] if words else "")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
