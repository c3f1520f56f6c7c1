"""From a constructor's arguments to a running engine."""

from collections.abc import Callable, Mapping
from typing import cast

from msgspec.structs import replace

from spillq._buffer.runtime.engine import Engine
from spillq._clock import Clock, SystemClock
from spillq._config import gather, settings_from
from spillq._errors import ConfigError, SpillqError, StoreError
from spillq._format.report import Report, decode_report
from spillq._platform.threads import Overdue, within
from spillq._records import Drop
from spillq._settings import BufferSettings, redact, store_at
from spillq._storage.cipher import Cipher, keys_needed, load_cipher
from spillq._storage.lmdb.store import LmdbStore
from spillq._storage.protocol import Store

_PATIENCE_FOR_KEY = 6  # time-outs, since giving up keeps the program from starting


def open_engine(
    options: Mapping[str, object],
    given_store: Store | str | None,
    codec: object,
    on_drop: Callable[[Drop], object] | None,
    clock: Clock | None,
    *,
    in_memory: bool,
) -> Engine:
    settings, given_store = _settings_and_store(options, given_store, in_memory=in_memory)
    if codec is not None and not all(callable(getattr(codec, name, None)) for name in ("encode", "decode")):
        raise ConfigError(f"codec cannot be {codec!r}: it needs an encode and a decode method")
    if on_drop is not None and not callable(on_drop):
        raise ConfigError(f"on_drop cannot be {on_drop!r}: it must be callable")
    store = None if in_memory else _choose_store(settings, given_store)
    try:
        cipher, last_report = _survey_first(store, settings) if store else (None, None)
        return Engine(settings, store, cipher, clock or SystemClock(), on_drop, last_report)
    except (OSError, StoreError) as error:
        if isinstance(error, SpillqError) and type(error) is not StoreError:
            raise
        raise StoreError(f"cannot use {settings.directory or store} for a buffer: {error}") from error


def _settings_and_store(
    options: Mapping[str, object], store: Store | str | None, *, in_memory: bool
) -> tuple[BufferSettings, Store | str | None]:
    if in_memory and (options.get("directory") or options.get("store")):
        raise ConfigError("in_memory() takes no directory or store: it has no persisted tier")
    given = gather(None, "buffer", options if store is None else {**options, "store": store})
    if in_memory:
        given.pop("directory", None)
    if in_memory or hasattr(store, "connect"):
        given.pop("store", None)
    settings = settings_from(BufferSettings, given)
    if settings.store:
        return replace(settings, store=redact(settings.store)), settings.store
    return settings, store


def _choose_store(settings: BufferSettings, store: Store | str | None) -> Store:
    if store and settings.directory:
        raise ConfigError("directory and store were both given; a buffer has one persisted tier")
    if isinstance(store, str):
        return cast(Store, store_at(store))
    if store:
        return store
    if not settings.directory:
        raise ConfigError("directory cannot be None: give a path or a store, or use RetryBuffer.in_memory()")
    return LmdbStore(settings.directory, share_limit=settings.disk_limit_scope == "directory")


def _survey_first(store: Store, settings: BufferSettings) -> tuple[Cipher | None, Report | None]:
    """Before anything is changed: the key, checked against what is stored, and the last run's limits."""
    session = store.connect(settings.name)

    def load() -> tuple[Cipher | None, Report | None]:
        try:
            runs = session.survey()
        except Exception:
            if not session.shared:
                raise
            runs = []  # a server that is down must not stop the program from starting
        finally:
            session.close()
        reports = filter(None, (decode_report(run.report) for run in runs))
        alike = (report for report in reports if report.max_disk_fraction == settings.max_disk_fraction)
        last_report = max(alike, key=lambda report: report.at, default=None)
        return load_cipher(settings.encryption_key_file, keys_needed(runs)), last_report

    # With no key to wait for, the buffer can open without an answer.
    seconds = settings.store_timeout * (_PATIENCE_FOR_KEY if settings.encryption_key_file else 1)
    try:
        return within(seconds, load)
    except Overdue:
        if settings.encryption_key_file:
            raise StoreError(f"it has not answered for {seconds:g} s") from None
        return None, None
