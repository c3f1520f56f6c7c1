"""The user's state directory, where a backlog is kept when no place is given."""

import logging
from collections.abc import Callable
from pathlib import Path

import platformdirs

from spillq._clock import Throttle
from spillq._errors import EncryptionKeyError, StoreError

logger = logging.getLogger("spillq")
_once = Throttle()


def open_at_home[T](name: str, on_disk: Callable[[Path], T], in_memory: Callable[[], T]) -> T:
    """Nobody asked for this directory, so delivery must not depend on it."""
    directory = None
    try:
        return on_disk(directory := _state_directory() / name)
    except EncryptionKeyError:
        raise
    except StoreError as error:
        if _once.allows(directory):
            remedy = "Set SPILLQ_DIRECTORY to a directory that this user can write to"
            logger.warning(
                "the backlog is kept in memory only, and ends with the process: %s. %s", error, remedy
            )
    return in_memory()


def _state_directory() -> Path:
    try:
        return platformdirs.user_state_path("spillq").expanduser()
    except RuntimeError:
        raise StoreError("this user has no home directory") from None
