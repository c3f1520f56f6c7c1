"""OTLP over HTTP."""

from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from spillq import Unavailable
from spillq._delivery.judging.network import error_for_class
from spillq._delivery.outcomes import reworded
from spillq._delivery.scrubbing import scrub
from spillq.http._endpoint import Endpoint, Response, compress
from spillq.http._headers import masked
from spillq.http._rules import PRESETS, otlp_rules
from spillq.otel._options import Options


class HttpTransport:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._url = options.endpoint
        self._headers = {**PRESETS["otlp"].headers, **options.headers}
        if options.compression:
            self._headers["content-encoding"] = options.compression
        files = options.ca_file, options.certificate_file, options.key_file
        if self._url.lower().startswith("http:"):  # the variables may be meant for another signal
            files = None, None, None
        self._endpoint = Endpoint(self._url, timeout=options.timeout, tls=files)
        self._session = options.given.session or options.provided_credentials()
        self._is_stale = False

    def send(self, request: bytes) -> bytes:
        """Return the body of a successful answer, or raise a DeliveryError."""
        if self._options.compression:
            request = compress(request, self._options.compression)
        try:
            return self._post(request)
        except Exception:
            self._endpoint.close()
            self._is_stale = True
            raise

    def _post(self, request: bytes) -> bytes:
        response = self._by_session(request) if self._session else self._endpoint.post(request, self._headers)
        if error := otlp_rules(response):
            error.problem = _message(response.body) or error.problem
            raise error
        return response.body

    def _renew_session(self) -> None:
        """Only its connections are closed: a user's session may not survive its own `close`."""
        for adapter in getattr(self._session, "adapters", {}).values():
            adapter.close()
        self._session = self._options.given.session or self._options.provided_credentials()
        self._is_stale = False

    def _by_session(self, request: bytes) -> Response:
        """Through the user's `requests` session, which may sign requests or refresh tokens."""
        options = self._options
        certificate = options.certificate_file
        try:
            if self._is_stale:
                self._renew_session()
            answer = self._session.post(
                self._url,
                data=request,
                headers=self._headers,
                timeout=options.timeout,
                allow_redirects=False,
                verify=options.ca_file,
                cert=(certificate, options.key_file) if options.key_file else certificate,
            )
        except Exception as error:
            reason = f"{self._endpoint.origin}: {type(error).__name__}"
            known = error_for_class(error)
            raise reworded(
                known if isinstance(known, Unavailable) else Unavailable(), reason, None
            ) from error
        sent = ((name.lower(), str(value)) for name, value in answer.request.headers.items())
        body = answer.content if answer.status_code < 300 else masked(answer.content, sent)
        return Response(answer.status_code, answer.headers, body)

    def close(self) -> None:
        self._endpoint.close()


def _message(body: bytes) -> str:
    try:
        return scrub(Status.FromString(body).message)
    except DecodeError:
        return ""
