"""HttpSender: a forwarder's `send` for any HTTP endpoint."""

import ssl
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from spillq import Batch, ConfigError, DeliveryError, Rejected, Unauthorized, Unavailable
from spillq._delivery.batch import ack_part
from spillq._delivery.destinations import Destination
from spillq._settings import Duration, PathLike, above_zero, checked, one_of
from spillq._units import parse_duration
from spillq.http import _bodies, _elasticsearch, _influx, _loki
from spillq.http._bodies import BodyFormat
from spillq.http._endpoint import Compression, Endpoint, Response, compress
from spillq.http._headers import checked_headers, is_header_value
from spillq.http._items import Request, settle
from spillq.http._rules import PRESETS, PresetName, Rules

Body = Callable[[Batch[Any]], bytes | str]


class HttpSender:
    """POSTs each batch to `url`: `Forwarder(buffer, HttpSender(url))`. docs/exporters.md has the options.

    It keeps connections alive, is thread-safe, and may be made before a fork.
    """

    def __init__(
        self,
        url: str,
        *,
        body: BodyFormat | Body | None = None,
        rules: PresetName | Rules = "http",
        headers: Mapping[str, str] | Callable[[], Mapping[str, str]] | None = None,
        attr_headers: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        compression: Compression | None = None,
        timeout: Duration = 10,
        proxy: str | bool = True,
        ca_file: PathLike | None = None,
        client_certificate_file: PathLike | None = None,
        client_key_file: PathLike | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        if not callable(rules):
            checked("rules", rules, one_of(PresetName))
        preset = PRESETS["http"]._replace(rules=rules) if callable(rules) else PRESETS[rules]
        self._rules = preset.rules
        self._settles_items = not callable(rules)
        self._body = body or preset.body
        if not callable(self._body):
            checked("body", self._body, one_of(BodyFormat))
        if labels and self._body != "loki":
            raise ConfigError("labels are for Loki's body format: give rules='loki', and no other body")
        self._labels = _loki.checked_labels(labels or {})
        content_type = _bodies.CONTENT_TYPES[preset.body if callable(self._body) else self._body]
        self._headers = {"content-type": content_type, **preset.headers}
        self._fresh_headers = headers if callable(headers) else None
        given = {} if headers is None or callable(headers) else checked_headers(headers)
        self._headers |= given
        self._attr_headers = {attr: name.lower() for attr, name in (attr_headers or {}).items()}
        checked_headers(dict.fromkeys(self._attr_headers.values(), ""))
        if compression is not None:
            checked("compression", compression, one_of(Compression))
        self._compression = compression
        if self._compression:
            if encoding := self._headers.get("content-encoding"):
                raise ConfigError(f"compression cannot be {compression!r}: payloads are {encoding} already")
            self._headers["content-encoding"] = self._compression
        files = ca_file, client_certificate_file, client_key_file
        if ssl_context and any(files):
            raise ConfigError("ssl_context and TLS files were both given; load the files into the context")
        seconds = checked("timeout", timeout, above_zero(parse_duration))
        self._endpoint = Endpoint(url, timeout=seconds, tls=ssl_context or files, proxy=proxy)
        self._tick = _influx.tick_of(url) if self._body == "influx" else 1
        self.destination = Destination.at(url, given)

    def __call__(self, batch: Batch[Any]) -> None:
        headers = self._headers_for(batch)
        if self._body == "raw":
            self._post_each(batch, headers)
            return
        request = self._request_for(batch)
        self._post(request.body, batch.id, headers, partial(self._settle, batch, request))

    def _request_for(self, batch: Batch[Any]) -> Request:
        match self._body:
            case "ndjson":
                body = _bodies.ndjson(batch.payloads)
            case "json":
                body = _bodies.json_array(batch.payloads)
            case "elasticsearch":
                return _elasticsearch.request_for(batch.entries)
            case "loki":
                attrs = {name: it for name, it in batch.attrs.items() if name not in self._attr_headers}
                return _loki.request_for(batch.entries, self._labels | attrs)
            case "influx":
                return _influx.request_for(batch.entries, self._tick)
            case function:
                assert callable(function)
                if not isinstance(made := function(batch), bytes | bytearray | str):
                    raise Unavailable(f"the body function returned a {type(made).__name__}, not bytes or str")
                body = made.encode() if isinstance(made, str) else bytes(made)
        return Request(body, partial(_elasticsearch.failed_entries, range(len(batch))))

    def _settle(
        self, batch: Batch[Any], request: Request, response: Response, error: DeliveryError
    ) -> DeliveryError | None:
        failures = request.failed_entries(response) if self._settles_items else None
        return settle(batch, failures) if failures else error

    def _post_each(self, batch: Batch[Any], headers: dict[str, str]) -> None:
        for index, entry in enumerate(batch.entries):
            try:
                self._post(_bodies.raw(entry.payload), entry.id, headers)
            except Exception:
                batch.release(entries=batch.entries[index + 1 :])  # the error is about this entry alone
                raise
            if not ack_part(batch, entry):
                return  # the forwarder has closed, and the rest is back in the buffer
            headers.pop("spillq-lost-entries", None)

    def _headers_for(self, batch: Batch[Any]) -> dict[str, str]:
        headers = dict(self._headers)
        if self._fresh_headers:
            try:
                fresh = self._fresh_headers()
            except Exception as error:  # its text may hold the secret that it was fetching
                raise Unavailable(f"the headers callable raised {type(error).__name__}") from error
            try:
                headers |= checked_headers(fresh)
            except ConfigError as error:
                raise Unauthorized(error) from None
        for attr, name in self._attr_headers.items():
            if (value := batch.attrs.get(attr)) is not None:
                if not is_header_value(value):
                    raise Rejected(f"the attr {attr!r} is not one line of Latin-1 text, as a header must be")
                headers[name] = value
        if batch.lost:
            headers["spillq-lost-entries"] = str(batch.lost.entries)
        return headers

    def _post(
        self,
        body: bytes,
        key: str,
        headers: dict[str, str],
        narrow: Callable[[Response, DeliveryError], DeliveryError | None] = lambda _, error: error,
    ) -> None:
        """`narrow` may settle what a failure's answer names, and returns the error of the rest."""
        if self._compression:
            body = compress(body, self._compression)
        try:
            response = self._endpoint.post(body, {**headers, "idempotency-key": key})
            if (error := self._rules(response) or _redirect(response)) and (error := narrow(response, error)):
                raise error
        except Exception:
            self._endpoint.close()  # the connection, its address or a TLS file may have gone stale
            raise

    def close(self) -> None:
        """Close idle connections. A later send opens new ones."""
        self._endpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<HttpSender to {self._endpoint.origin}>"


def _redirect(response: Response) -> Unavailable | None:
    if 300 <= response.status < 400:
        return Unavailable(f"HTTP {response.status}: a redirect is not followed; give the final URL")
    return None
