"""The server under test: its address, and the few requests that aren't part of the load."""

import json
import re
import ssl
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from time import monotonic
from typing import Any, Self
from urllib.parse import quote, urlsplit

from embserve.errors import EmbserveError, first_line
from embserve.loadgen.bodies import Body
from embserve.loadgen.scenario import Route

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([ -~\t]*)", re.ASCII)
_ENDING_OF_A_URL = re.compile(r"(/v2(/models(/.*)?)?|/v1/models/.*:(predict|recommend))?/*$")
_OWN_HEADERS = ("Content-Length", "Transfer-Encoding")


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    model: str
    version: str | None = None
    prefix: str = ""  # The path under which a proxy serves the server.
    tls: ssl.SSLContext | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 10

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self._authority}{self.prefix}"

    @cached_property
    def model_path(self) -> str:
        version = f"/versions/{quote(self.version, safe='')}" if self.version else ""
        return f"/v2/models/{quote(self.model, safe='')}{version}"

    def path_of(self, route: Route) -> str:
        if route == "infer":
            return f"{self.model_path}/infer"
        return f"/v1{self.model_path.removeprefix('/v2')}:{route}"

    def with_token(self, token: str) -> Self:
        name, value = _header(f"Authorization: Bearer {token}")
        return replace(self, headers={**self.headers, name: value})

    def as_bytes(self, body: Body) -> bytes:
        """Returns the complete HTTP request that posts `body` to its route."""
        lines = [f"POST {self.prefix}{self.path_of(body.route)} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in self._headers(body).items()]
        return "\r\n".join([*lines, "", ""]).encode() + body.content

    def ask(self, path: str, body: Body | None = None) -> tuple[int, bytes]:
        """Sends a GET, or a POST if there is a `body`. Returns the reply's status and content."""
        try:
            with closing(self._connection()) as connection:
                return self._exchange(connection, path, body)
        except (OSError, HTTPException) as error:
            raise EmbserveError(f"can't reach {self.url}: {self._explain(error)}") from error

    def latencies_ms(self, bodies: Iterable[Body]) -> list[float]:
        """Posts the bodies in turn on one open connection, and times those that are answered."""
        found = []
        with suppress(OSError, HTTPException), closing(self._connection()) as connection:
            connection.connect()
            for body in bodies:
                began = monotonic()
                if self._exchange(connection, self.path_of(body.route), body)[0] == 200:
                    found.append((monotonic() - began) * 1e3)
        return found

    def metadata(self) -> Any:
        status, content = self.ask(self.model_path)
        if status != 200:
            raise self.refusal(self.model_path, status, content)
        try:
            return json.loads(content)
        except ValueError as error:
            raise EmbserveError(
                f"{self.url}{self.model_path} gave no JSON: is that an inference server's URL?"
            ) from error

    def refusal(
        self, path: str, status: int, content: bytes, if_denied: str = "give --api-key or --header"
    ) -> EmbserveError:
        advice = {401: f" ({if_denied})", 404: " (check the URL and --model)"}
        return EmbserveError(
            f"{self.url}{path} answered {status}{advice.get(status, '')}: {error_text(content)}"
        )

    @property
    def _authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def _connection(self) -> HTTPConnection:
        connect = partial(HTTPSConnection, context=self.tls) if self.tls else HTTPConnection
        return connect(self.host, self.port, timeout=self.timeout)

    def _exchange(
        self, connection: HTTPConnection, path: str, body: Body | None
    ) -> tuple[int, bytes]:
        method, content = ("POST", body.content) if body else ("GET", None)
        connection.request(method, self.prefix + path, content, self._headers(body))
        reply = connection.getresponse()
        return reply.status, reply.read()

    def _headers(self, body: Body | None) -> dict[str, str]:
        headers: dict[str, object] = {"Host": self._authority}
        if body:
            headers |= {"Content-Type": "application/json", "Content-Length": len(body.content)}
            headers |= body.headers
        return {name: str(value) for name, value in headers.items()} | dict(self.headers)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"its certificate isn't trusted ({error.verify_message}); give --ca-file"
        if isinstance(error, ssl.SSLError):
            return f"TLS failed ({error.reason}); is it http://?"
        if isinstance(error, TimeoutError):
            return f"no answer within --timeout, {self.timeout:g} s"
        if isinstance(error, HTTPException | ConnectionResetError):
            return "it gave no HTTP reply" + ("" if self.tls else "; is it https://?")
        return getattr(error, "strerror", None) or first_line(error)


def locate(
    url: str,
    model: str,
    version: str | None,
    timeout: float,
    headers: Iterable[str] = (),
    ca_file: Path | None = None,
    insecure: bool = False,
) -> Target:
    """Builds a target. `url` may omit its scheme, and may end in a route such as `/v2/models`."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port, host = parts.port, (parts.hostname or "").encode("idna").decode()
    except ValueError as error:
        raise EmbserveError(f"{url!r} is not a URL: {first_line(error)}") from error
    if parts.username is not None or parts.query:
        raise EmbserveError("the URL can hold no credentials or query: give --api-key or --header")
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[!-~]+", host):
        raise EmbserveError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
    prefix = quote(_ENDING_OF_A_URL.sub("", parts.path, count=1), safe="/%")
    tls = _tls(ca_file, insecure) if parts.scheme == "https" else None
    port = (443 if tls else 80) if port is None else port
    return Target(host, port, model, version, prefix, tls, dict(map(_header, headers)), timeout)


def error_text(content: bytes) -> str:
    """Returns the message in an error reply, as one short line that is safe to print."""
    try:
        text = str(json.loads(content)["error"])
    except (ValueError, KeyError, TypeError):
        text = content[:1000].decode(errors="replace")
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())


def _header(line: str) -> tuple[str, str]:
    # The message doesn't quote the line, which may hold a secret.
    if not (found := _HEADER.fullmatch(line.strip())):
        raise EmbserveError("--header must be 'Name: value', and it and --api-key plain ASCII")
    if (name := found[1].title()) in _OWN_HEADERS:
        raise EmbserveError(f"--header can't set {name}, which follows from each request")
    return name, found[2]


def _tls(ca_file: Path | None, insecure: bool) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise EmbserveError(f"--ca-file {ca_file} is not a file of PEM certificates") from error
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
