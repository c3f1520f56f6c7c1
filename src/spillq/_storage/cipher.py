"""Encryption at rest: the key file, and AES-GCM under a fresh key for each value."""

import os
from collections.abc import Iterable, Set
from contextlib import suppress
from functools import partial
from pathlib import Path

from spillq._errors import ConfigError, EncryptionKeyError
from spillq._platform.files import make_directories, sync_path, write_file
from spillq._storage.protocol import Bytes, RunInfo

_KEY_BYTES = 32
_LONGEST_KEY_FILE = 4096
_SALT_BYTES = 16
_NONCE = bytes(12)  # safe because no derived key is used twice


class Cipher:
    """Deriving a key from a random salt lifts GCM's limit of 2**32 values for one key."""

    def __init__(self, key: bytes) -> None:
        import hmac  # it loads OpenSSL, which most programs can do without

        try:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError as error:
            raise ConfigError("encryption_key_file needs spillq's `crypto` extra (cryptography)") from error
        self._aes = AESGCM
        self._derive = partial(hmac.digest, key, digest="sha256")
        self.key_id = self._derive(b"spillq key id").hex()[:16]

    def encrypt(self, plain: Bytes, context: bytes) -> bytes:
        salt = os.urandom(_SALT_BYTES)
        return salt + self._aes(self._derive(salt)).encrypt(_NONCE, plain, context)

    def decrypt(self, sealed: memoryview, context: bytes) -> bytes:
        return self._aes(self._derive(sealed[:_SALT_BYTES])).decrypt(_NONCE, sealed[_SALT_BYTES:], context)


def keys_needed(runs: Iterable[RunInfo]) -> set[str]:
    """The ids of the keys that stored data is encrypted with."""
    return {run.key_id for run in runs if run.key_id and run.segments}


def load_cipher(path: Path | None, needed: Set[str]) -> Cipher | None:
    """Read the key, or create it if no stored data needs one. `needed` holds the key ids of stored data."""
    if path is None:
        if needed:
            raise EncryptionKeyError("the stored data is encrypted: set encryption_key_file to its key")
        return None
    try:
        if not needed and not path.exists():
            _create_key(path)
        with path.open("rb") as file:
            text = file.read(_LONGEST_KEY_FILE)
    except FileNotFoundError:
        raise EncryptionKeyError(f"the stored data is encrypted, and its key {path} is missing") from None
    except OSError as error:
        raise EncryptionKeyError(f"encryption_key_file {path} cannot be used: {error}") from error
    cipher = Cipher(_parse_key(text, path))
    if needed - {cipher.key_id}:
        raise EncryptionKeyError(f"{path} holds the wrong key: the stored data was encrypted with another")
    return cipher


def _parse_key(text: bytes, path: Path) -> bytes:
    key = text
    with suppress(ValueError):
        key = bytes.fromhex(text.decode("utf-8-sig"))
    if len(key) != _KEY_BYTES:
        raise EncryptionKeyError(f"{path} is not a key: it must hold 64 hexadecimal digits, or 32 raw bytes")
    return key


def _create_key(path: Path) -> None:
    key = os.urandom(_KEY_BYTES)
    Cipher(key)  # fail before writing if the extra is missing
    make_directories(path.parent)
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        write_file(draft, key.hex().encode() + b"\n", durable=True)
        # A link appears whole and never replaces, so workers that start together agree on one key.
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    sync_path(path.parent)
