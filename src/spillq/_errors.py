"""The errors that spillq raises."""


class SpillqError(Exception):
    """The base of every error that spillq raises."""


class ConfigError(SpillqError, ValueError):
    """A setting or an argument has a value that cannot be used."""


class InvalidEntry(SpillqError, TypeError, ValueError):
    """A payload, key, attrs or event count cannot be stored so that it comes back equal."""


class EntryTooLarge(SpillqError, ValueError):
    """One entry is larger than the buffer could ever hold. Nothing was evicted for it."""


class BufferFull(SpillqError):
    """The buffer is at its limit and `when_full` forbids dropping.

    `accepted` is how many leading payloads of a `push_many` were stored all the same.
    """

    accepted = 0


class BufferClosed(SpillqError):
    """The buffer was used after `close()`."""


class StoreError(SpillqError):
    """The persisted tier cannot be used at the moment. Nothing stored was deleted.

    `accepted` is how many leading payloads of a `push_many` were made durable all the same.
    """

    accepted = 0


class EncryptionKeyError(StoreError):
    """The key is missing, unreadable or not the one that the stored data needs."""
