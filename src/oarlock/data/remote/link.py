"""A trainer's connection to one reader."""

import os
import re
import ssl
from pathlib import Path
from typing import Any

from oarlock.data.remote.protocol import (
    GREET,
    INSTANCE,
    Greeting,
    Request,
    flight_library,
    pem_content,
)
from oarlock.data.remote.signatures import Signer, token
from oarlock.errors import InputError, OarlockError
from oarlock.settings.schema.readers import TOKEN

_users_of_grpc: set[int] = set()


class Unanswered(Exception):
    """The reader is down, or cannot be reached."""


class Refused(Unanswered):
    """It is up, but not for this job."""


def trusted_certificates(path: str | None) -> bytes | None:
    if path is None:
        return None
    try:
        content = pem_content(Path(path))
        ssl.create_default_context(cafile=path)
    except InputError as error:
        raise InputError(f"data.readers.certificate: {error}") from None
    except ssl.SSLError:
        raise InputError(f"data.readers.certificate: {path} is not a PEM certificate.") from None
    return content


def refuse_if_forked() -> None:
    """There gRPC would hang."""
    if _users_of_grpc - {os.getpid()}:
        raise OarlockError(
            "This process was forked from one that had used data.readers, and gRPC does not "
            "survive that. Start it with multiprocessing's 'spawn' or 'forkserver'."
        )


class Link:
    """Not for the main thread, where PyArrow would replace the signal handlers during a call."""

    def __init__(self, address: str, certificates: bytes | None) -> None:
        _users_of_grpc.add(os.getpid())
        self._flight, self._is_encrypted = flight_library(), certificates is not None
        self._client = self._flight.connect(
            f"grpc+{'tls' if certificates else 'tcp'}://{address}",
            tls_root_certs=certificates,
            # A proxy for the internet is no way to the next rack.
            generic_options=[("grpc.enable_http_proxy", 0)],
        )

    def _options(self, seconds: float) -> Any:
        return self._flight.FlightCallOptions(timeout=seconds)

    def greet(self, seconds: float) -> Greeting:
        try:
            (result,) = self._client.do_action(INSTANCE, self._options(seconds))
            self._signer = Signer(result.body.to_pybytes().decode())
            action = GREET, self._signer.signed(b"")
            (result,) = self._client.do_action(action, self._options(seconds))
            return Greeting.model_validate_json(result.body.to_pybytes())
        except Exception as error:  # PyArrow's have no base in common.
            problem = self._problem(error, seconds)
            if isinstance(error, ValueError | LookupError | NotImplementedError):
                problem = Refused("it is not a reader of this version of Oarlock")
            raise problem from None

    def get(self, request: Request) -> list[memoryview]:
        ticket = self._flight.Ticket(self._signer.signed(request.model_dump_json().encode()))
        try:
            table = self._client.do_get(ticket, self._options(request.seconds)).read_all()
            return [memoryview(part.buffers()[1])[: len(part)] for part in table.column(0).chunks]
        except Exception as error:
            raise self._problem(error, request.seconds) from None

    def _problem(self, error: Exception, seconds: float) -> Unanswered:
        if isinstance(error, self._flight.FlightUnauthenticatedError):
            return Refused(f"its {TOKEN} is not " + ("ours" if token() else "set here"))
        if isinstance(error, self._flight.FlightTimedOutError):
            return Unanswered(f"it did not answer within {seconds:g} s")
        text = re.sub(r"(?s)^.*(with message|last error): |\.? (gRPC|Detail:).*", "", str(error))
        if "Connection refused" in text:
            return Unanswered("nothing listens there")
        if not self._is_encrypted and "failed to connect" in str(error) and "closed" in text:
            text += " (if it uses TLS, set data.readers.certificate)"
        return Unanswered(text)
