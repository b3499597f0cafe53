"""Validates the host, the port and the TLS files with which a reader listens."""

import ipaddress
import socket
import ssl
from pathlib import Path

from oarlock.errors import InputError
from oarlock.readers.protocol import read_pem, shared_token
from oarlock.settings.schema.readers import TOKEN_VARIABLE


class Endpoint:
    """Where a reader listens. The constructor checks all that it can without opening a socket.

    Attributes:
        is_local: Whether only this machine can connect. If others can, `OARLOCK_READER_TOKEN` must
            be set.
        tls: The contents of the PEM files as `[(certificate, key)]`, or `[]` without TLS.
        location: The URI for the Flight server.
    """

    def __init__(self, host: str, port: int, certificate: Path | None, key: Path | None) -> None:
        self._host = "127.0.0.1" if host == "localhost" else host.strip("[]")
        self._port = port
        self.is_local = _is_loopback(self._host)
        if not self.is_local and not shared_token():
            raise InputError(
                f"--host {host} is not a loopback address, so anyone who can reach it could read "
                f"the data. Set {TOKEN_VARIABLE} to the same secret for the readers and the "
                "trainers."
            )
        if not 0 <= port < 2**16:
            raise InputError(f"--port is {port}. Give one up to 65535, or 0 for any that is free.")
        if key and not certificate:
            raise InputError("--key has no effect without --certificate.")
        self.tls = [_read_certificate_pair(certificate, key or certificate)] if certificate else []
        self.location = f"grpc+{'tls' if self.tls else 'tcp'}://{self.address(port)}"

    def address(self, port: int) -> str:
        """Returns `host:port` for this host, with brackets around an IPv6 address."""
        return f"[{self._host}]:{port}" if ":" in self._host else f"{self._host}:{port}"

    def check_port(self) -> None:
        """Binds the port briefly, and raises an `InputError` if that fails.

        Call this before the data is prepared, which may take hours.
        """
        try:
            with socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((self._host, self._port))
        except OSError as error:
            raise InputError(
                f"Cannot listen at {self.address(self._port)}: {error.strerror}. "
                "Give another --host or --port."
            ) from None


def _is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback IP address.

    A name is not looked up, because it might resolve differently by the time that it is bound.
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _read_certificate_pair(certificate: Path, key: Path) -> tuple[bytes, bytes]:
    """Returns the content of a certificate and its key, after checking that they match."""
    pair = (read_pem(certificate), read_pem(key))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise InputError(
            f"{certificate} and {key} are not a PEM certificate and its unencrypted key."
        ) from None
    return pair
