"""Takes the server's ports, and checks its certificate, before anything is loaded."""

import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from embserve.errors import EmbserveError


@dataclass(frozen=True)
class Tls:
    """The contents of the two files, so that every process serves what was there at the start."""

    certificate: bytes
    key: bytes

    @staticmethod
    def read(certificate: Path, key: Path) -> "Tls":
        try:
            tls = Tls(certificate.read_bytes(), key.read_bytes())
            tls.context()
        except OSError as error:
            raise EmbserveError(
                "--tls-cert and --tls-key must be a certificate and its unencrypted key, in PEM: "
                f"{error.strerror}"
            ) from error
        return tls

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # `ssl` reads only files. This one is in memory, so the key never reaches a disk.
        with os.fdopen(os.memfd_create("embserve-tls"), "wb", buffering=0) as file:
            file.write(self.certificate + b"\n" + self.key)
            # The empty password keeps an encrypted key from prompting for one.
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        return context


def listen(
    host: str, port: int, check_address: Callable[[str], None], flag: str = "--port"
) -> socket.socket:
    """Returns a listening socket. `check_address` gets the resolved address, and may raise."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        check_address(str(address[0]))
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        message = f"can't listen on {host}:{port}: {reason}; change --host or {flag}"
        raise EmbserveError(message) from error


def reserve(host: str, port: int, check_address: Callable[[str], None], flag: str) -> socket.socket:
    """Returns a socket that keeps a port for this server's gRPC listeners, and accepts nothing.

    grpcio can't take over a socket, so each process binds its own, with SO_REUSEPORT. That alone
    would let a second server join in silence. But a server first listens without the option, which
    fails while another server has this socket.
    """
    with listen(host, port, check_address, flag) as alone:
        family, address = alone.family, alone.getsockname()
    reserved = socket.socket(family)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    reserved.bind(address)
    return reserved


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
