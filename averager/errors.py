"""Every error that a caller can get, split by whose fault it is. Pickles name this module, so the classes stay here."""

import logging


class AveragerError(Exception):
    """Base of all errors. A call that raises one has not changed the caller's tensors."""


class ConfigError(AveragerError, ValueError):
    """A setting or an argument cannot be used."""


class TensorError(AveragerError, ValueError):
    """The tensors cannot be averaged."""


class NonFiniteError(TensorError):
    """A tensor holds NaN, an infinity, or a value beyond float32. The others' round does not wait."""


class MismatchError(AveragerError):
    """This trainer's shapes, PowerSGD rank, reduction or optimizer settings differ from those of its run."""


class AuthError(AveragerError):
    """This side's secret does not match the swarm's, or its invite has expired or been revoked."""


class RoundTimeout(AveragerError, TimeoutError):
    """No round was committed in time. The message says what was missing.

    `maybe_counted` is true if the other trainers may still receive a mean that holds this contribution.
    """

    def __init__(self, message: str, *, maybe_counted: bool = False) -> None:
        super().__init__(message)
        self.maybe_counted = maybe_counted


class RunEnded(AveragerError):
    """So many trainers have left cleanly that no round can take place."""


class PeerError(AveragerError):
    """The peer is closed, speaks another protocol version, or failed at its own work."""


class ProtocolError(PeerError):
    """The other side sent something that the protocol does not allow."""


class NonFiniteChunk(ProtocolError):
    """A chunk holds NaN or an infinity."""


class OverLimit(ProtocolError):
    """Something is past one of a peer's limits."""


class DonorFailed(ProtocolError):
    """A donor could not send its replica, and has said why."""


class Unsendable(DonorFailed):
    """A donor's optimizer has state that no snapshot can hold."""


class StartAgain(AveragerError):
    """Too few trainers of a round's first phase are left for the next. The client handles this itself."""


class Behind(AveragerError):
    """An optimizer's history is not its run's head. The optimizer handles this itself, by catching up."""


class NoWeight(ConfigError):
    """Every trainer gave weight 0."""


def report_crash(what: str, error: BaseException) -> str:
    """Logs an unexpected error with its traceback, and returns the reason to give to whatever depended on `what`."""
    logging.getLogger("averager").error("%s failed unexpectedly", what.capitalize(), exc_info=error)
    return f"{what} failed unexpectedly: {error!r}"
