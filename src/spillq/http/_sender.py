"""HttpSender: a forwarder's `send` for any HTTP endpoint."""

import ssl
from collections.abc import Callable, Mapping
from typing import Any, Self

from spillq import Batch, ConfigError, Rejected, Unauthorized, Unavailable
from spillq._delivery.batch import ack_part
from spillq._settings import Duration, PathLike, above_zero, checked, one_of
from spillq._units import parse_duration
from spillq.http import _bodies
from spillq.http._bodies import BodyFormat
from spillq.http._endpoint import Compression, Endpoint, Response, compress, tls_context
from spillq.http._headers import checked_headers, is_header_value
from spillq.http._rules import PRESETS, PresetName, Rules


class HttpSender:
    """POSTs each batch to `url`: `Forwarder(buffer, HttpSender(url))`. docs/exporters.md has the options.

    It keeps connections alive, is thread-safe, and may be made before a fork.
    """

    def __init__(
        self,
        url: str,
        *,
        body: BodyFormat | None = None,
        rules: PresetName | Rules = "http",
        headers: Mapping[str, str] | Callable[[], Mapping[str, str]] | None = None,
        attr_headers: Mapping[str, str] | None = None,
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
        self._body = body or preset.body
        checked("body", self._body, one_of(BodyFormat))
        self._headers = {"content-type": _bodies.CONTENT_TYPES[self._body], **preset.headers}
        self._fresh_headers = headers if callable(headers) else None
        if headers is not None and not callable(headers):
            self._headers |= checked_headers(headers)
        self._attr_headers = {attr: name.lower() for attr, name in (attr_headers or {}).items()}
        checked_headers(dict.fromkeys(self._attr_headers.values(), ""))
        if compression is not None:
            checked("compression", compression, one_of(Compression))
        self._compression = compression
        if self._compression:
            if encoding := self._headers.get("content-encoding"):
                raise ConfigError(f"compression cannot be {compression!r}: payloads are {encoding} already")
            self._headers["content-encoding"] = self._compression
        if ca_file or client_certificate_file or client_key_file:
            if ssl_context:
                raise ConfigError(
                    "ssl_context and TLS files were both given; load the files into the context"
                )
            ssl_context = tls_context(ca_file, client_certificate_file, client_key_file)
        seconds = checked("timeout", timeout, above_zero(parse_duration))
        self._endpoint = Endpoint(url, timeout=seconds, tls=ssl_context, proxy=proxy)

    def __call__(self, batch: Batch[Any]) -> None:
        headers = self._headers_for(batch)
        if self._body == "raw":
            self._post_each(batch, headers)
        else:
            encode = _bodies.ndjson if self._body == "ndjson" else _bodies.json_array
            self._post(encode(batch.payloads), batch.id, headers)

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

    def _post(self, body: bytes, key: str, headers: dict[str, str]) -> None:
        if self._compression:
            body = compress(body, self._compression)
        response = self._endpoint.post(body, {**headers, "idempotency-key": key})
        if error := self._rules(response) or _redirect(response):
            raise error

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
