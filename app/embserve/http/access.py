"""Who may do what. Tokens are compared in constant time, and appear in no message."""

import hashlib
import hmac
from enum import Enum, auto

from pydantic import SecretStr
from starlette.types import Scope

from embserve.errors import EmbserveError, RequestError
from embserve.settings import Settings


class Role(Enum):
    ANYONE = auto()
    CALLER = auto()  # Has the API key or the admin token, or the server has no key.
    INSIDER = auto()  # Has the admin token. For the demo served with no token, a caller will do.
    ADMIN = auto()  # Has the admin token.


# A route's operation is the name of its handler. An operation that isn't listed is denied to all.
ROLES = {
    "live": Role.ANYONE,
    "ready": Role.ANYONE,
    "infer": Role.CALLER,
    "predict": Role.CALLER,
    "feedback": Role.CALLER,
    "server_metadata": Role.CALLER,
    "repository_index": Role.CALLER,
    "model_names": Role.CALLER,
    "model_metadata": Role.CALLER,
    "model_config": Role.CALLER,
    "model_ready": Role.CALLER,
    "model_statistics": Role.CALLER,
    "all_statistics": Role.CALLER,
    "metrics": Role.CALLER,
    "quality": Role.CALLER,
    "trace": Role.CALLER,
    "openapi": Role.CALLER,
    "swagger_page": Role.CALLER,
    "redoc_page": Role.CALLER,
    "see_why_not_ready": Role.CALLER,
    "see_that_a_route_is_unknown": Role.CALLER,
    "see_vocabulary_entries": Role.INSIDER,
    "list_traces": Role.INSIDER,
    "load": Role.ADMIN,
    "unload": Role.ADMIN,
    "replace_rows": Role.ADMIN,
}


class Access:
    def __init__(self, settings: Settings) -> None:
        self._admin = _digest_of(settings.admin_token)
        self._key = _digest_of(settings.api_key)
        self._serves_only_demo = settings.serves_only_demo

    def refusal(self, operation: str, scope: Scope, of_demo: bool = False) -> RequestError | None:
        """`of_demo` says that the operation reveals nothing but the demo."""
        role = ROLES.get(operation)
        if role is Role.ANYONE or (role is Role.CALLER and self._key is None):
            return None
        given = _presented(scope)
        is_admin, has_key = _same(given, self._admin), _same(given, self._key)
        if role is None:
            return RequestError(f"no role may do {operation!r}", 403, "forbidden")
        if self._key and not (is_admin or has_key):
            message = "send the API key, as the header 'Authorization: Bearer KEY'"
            return RequestError(message, 401, "unauthorized")
        if is_admin or role is Role.CALLER:
            return None
        if self._admin:
            message = "send the admin token, as the header 'Authorization: Bearer TOKEN'"
            return RequestError(message, 403 if has_key else 401, "unauthorized")
        if role is Role.INSIDER and (of_demo or self._serves_only_demo):
            return None
        message = "this needs the admin token, but the server was started without --admin-token"
        return RequestError(message, 403, "forbidden")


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
