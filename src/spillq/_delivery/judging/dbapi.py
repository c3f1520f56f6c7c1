"""What the errors of database drivers mean. PEP 249 gives their classes the same names in every driver."""

import re

from spillq._delivery.outcomes import (
    DeliveryError,
    Interrupted,
    Rejected,
    TimedOut,
    Unauthorized,
    Unavailable,
    by_name,
    inferred,
)
from spillq._delivery.scrubbing import describe

_BY_CLASS = by_name((Rejected, "IntegrityError DataError"), (Interrupted, "OperationalError InterfaceError"))
# SQLSTATE codes, or their classes of two characters.
_BY_STATE = by_name(
    (Rejected, "22 23 54"),
    (Unauthorized, "28 42501"),
    (TimedOut, "57014"),
    (Unavailable, "08001 08004 25006 3D 53 57P03 42P01"),
    (Interrupted, "08 40 57"),
)
# A failure to connect has no code, and neither has a locked SQLite file.
_BY_TEXT = (
    (Unauthorized, re.compile("authentication failed|access denied|no password supplied", re.IGNORECASE)),
    (Unavailable, re.compile("connection (failed|timeout|refused|to server)|(not|n't) connect|resolve host")),
    (Unavailable, re.compile("is locked|unable to open|disk is full|no such table|readonly database")),
)


def error_for_database(error: BaseException) -> DeliveryError | None:
    names = [base.__name__ for base in type(error).__mro__]
    if not {"DatabaseError", "InterfaceError"}.intersection(names):
        return None
    driver = getattr(error, "orig", None) or error.__cause__  # under SQLAlchemy's or Django's error
    codes = (getattr(it, name, None) for it in (error, driver) for name in ("sqlstate", "pgcode"))
    state = next((code for code in codes if isinstance(code, str)), "")
    kind = _BY_STATE.get(state) or _BY_STATE.get(state[:2])
    kind = kind or next((_BY_CLASS[name] for name in names if name in _BY_CLASS), DeliveryError)
    if kind is Interrupted and not state:
        kind = next((kind for kind, pattern in _BY_TEXT if pattern.search(str(error))), kind)
    # The text of a refusal quotes the row, so it goes into `problem` only, which is never logged.
    reason = f"{names[0]} {state}".rstrip() if kind is Rejected else describe(error)
    return inferred(kind, reason, state or None, str(error))
