"""Exits with 0 if the container's server is ready. It imports no torch, and so is quick."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

TIMEOUT_SECONDS = 4
LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def connect() -> HTTPConnection:
    listening_on = os.environ.get("EMBSERVE_HOST", "")
    host = LOOPBACK_FOR.get(listening_on, listening_on)
    port = int(os.environ.get("EMBSERVE_PORT") or 8000)
    if not os.environ.get("EMBSERVE_TLS_CERT"):
        return HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)
    # The certificate names the service, not this address, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=context)


def main() -> None:
    connection = connect()
    try:
        connection.request("GET", "/v2/health/ready")
        reply = connection.getresponse()
    except (OSError, HTTPException) as error:
        sys.exit(f"no answer from {connection.host}:{connection.port}: {error}")
    if reply.status != 200:
        sys.exit(f"not ready: {reply.read().decode(errors='replace')}")


if __name__ == "__main__":
    main()
