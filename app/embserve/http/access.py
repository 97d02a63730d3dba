"""Checks bearer tokens. Tokens are compared in constant time, and never appear in messages."""

import hashlib
import hmac
from typing import TYPE_CHECKING

from starlette.types import Scope

from embserve.errors import EmbserveError, ErrorKind, RequestError
from embserve.protocol.roles import ROLES, Role

if TYPE_CHECKING:  # An HTTP worker gets only the digests, and does without pydantic's memory.
    from pydantic import SecretStr


class Access:
    def __init__(
        self,
        api_key: "SecretStr | None",
        admin_token: "SecretStr | None" = None,
        serves_only_demo: bool = False,
    ) -> None:
        self._key, self._admin = _digest_of(api_key), _digest_of(admin_token)
        self._serves_only_demo = serves_only_demo

    def refusal(self, operation: str, scope: Scope, of_demo: bool = False) -> RequestError | None:
        """Returns why access is denied, or None. `of_demo` means only the demo is revealed."""
        role = ROLES.get(operation)
        if role is Role.ANYONE or (role is Role.CALLER and self._key is None):
            return None
        given = _presented(scope)
        is_admin, has_key = _same(given, self._admin), _same(given, self._key)
        if role is None:
            return RequestError(f"no role may do {operation!r}", ErrorKind.FORBIDDEN)
        if self._key and not (is_admin or has_key):
            message = "send the API key, as the header 'Authorization: Bearer KEY'"
            return RequestError(message, ErrorKind.UNAUTHORIZED)
        if is_admin or role is Role.CALLER:
            return None
        if self._admin:
            message = "send the admin token, as the header 'Authorization: Bearer TOKEN'"
            return RequestError(message, ErrorKind.FORBIDDEN if has_key else ErrorKind.UNAUTHORIZED)
        if role is Role.INSIDER and (of_demo or self._serves_only_demo):
            return None
        message = "this needs the admin token, but the server was started without --admin-token"
        return RequestError(message, ErrorKind.FORBIDDEN)


def _digest_of(secret: "SecretStr | None") -> bytes | None:
    if secret is None:
        return None
    # A secret from a file often ends in a newline, which a header can't contain.
    if not (token := secret.get_secret_value().strip()):
        raise EmbserveError("--admin-token and --api-key can't be blank")
    return _digest(token.encode(errors="surrogateescape"))


def _presented(scope: Scope) -> bytes:
    header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
    scheme, _, token = header.partition(b" ")
    return _digest(token.strip() if scheme.lower() == b"bearer" else b"")


def _digest(token: bytes) -> bytes:
    """Hashes a token to a fixed length, so that comparisons don't reveal the token's length."""
    return hashlib.blake2s(token).digest()


def _same(given: bytes, expected: bytes | None) -> bool:
    return expected is not None and hmac.compare_digest(given, expected)
