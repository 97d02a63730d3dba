"""Who may call what. Tokens are compared in constant time, and appear in no message."""

import hashlib
import hmac

from pydantic import SecretStr
from starlette.types import Scope

from embserve.errors import EmbserveError, RequestError
from embserve.settings import Settings


class Access:
    def __init__(self, settings: Settings) -> None:
        self._admin = _digest_of(settings.admin_token)
        self._key = _digest_of(settings.api_key)
        self.needs_key = self._key is not None

    def refusal(self, scope: Scope) -> RequestError | None:
        """For any route but health."""
        if not self.needs_key:
            return None
        given = _presented(scope)
        if _same(given, self._key) | _same(given, self._admin):
            return None
        message = "send the API key, as the header 'Authorization: Bearer KEY'"
        return RequestError(message, 401, "unauthorized")

    def require_admin(self, scope: Scope) -> None:
        if self._admin is None:
            message = "models can't be changed, since the server was started without --admin-token"
            raise RequestError(message, 403, "forbidden")
        given = _presented(scope)
        if not _same(given, self._admin):
            message = "send the admin token, as the header 'Authorization: Bearer TOKEN'"
            raise RequestError(message, 403 if _same(given, self._key) else 401, "unauthorized")


def _digest_of(secret: SecretStr | None) -> bytes | None:
    if secret is None:
        return None
    # A secret that was read from a file often ends in a newline, which no header can.
    if not (token := secret.get_secret_value().strip()):
        raise EmbserveError("--admin-token and --api-key can't be blank")
    return _digest(token.encode(errors="surrogateescape"))


def _presented(scope: Scope) -> bytes:
    header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
    scheme, _, token = header.partition(b" ")
    return _digest(token.strip() if scheme.lower() == b"bearer" else b"")


def _digest(token: bytes) -> bytes:
    """Digests are equally long, so a comparison doesn't give away even the length."""
    return hashlib.blake2s(token).digest()


def _same(given: bytes, expected: bytes | None) -> bool:
    return expected is not None and hmac.compare_digest(given, expected)
