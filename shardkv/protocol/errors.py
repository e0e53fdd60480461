"""Errors that reach the client, and the texts that several commands share."""

from typing import Final

SYNTAX: Final = b"ERR syntax error"
WRONG_TYPE: Final = b"WRONGTYPE Operation against a key holding the wrong kind of value"
NOT_INTEGER: Final = b"ERR value is not an integer or out of range"
NOT_FLOAT: Final = b"ERR value is not a valid float"
NOT_POSITIVE: Final = b"ERR value is out of range, must be positive"
BAD_TIMEOUT: Final = b"ERR timeout is not an integer or out of range"
NO_SUCH_KEY: Final = b"ERR no such key"
DB_OUT_OF_RANGE: Final = b"ERR DB index is out of range"
LOADING: Final = b"LOADING Redis is loading the dataset in memory"
INTERNAL: Final = b"ERR Internal error; the server's log has the details"
LOG_UNWRITABLE: Final = b"MISCONF Errors writing to the AOF file"
BUSY_SCRIPT: Final = (
    b"BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE."
    b" If it has written or is stuck, SCRIPT KILL FORCE ends it and undoes its writes."
)
BUSY_FUNCTION: Final = BUSY_SCRIPT.replace(b"SCRIPT", b"FUNCTION")
TRANSACTION_UNDONE: Final = (
    b"EXECABORT Transaction discarded because its script was killed by force."
)
WORKER_NOT_ANSWERING: Final = b"BUSY That db's worker is not answering"
DIED: Final = b"ERR A worker died while this command ran, so it may or may not have taken effect"
TENANT_DELETED: Final = b"ERR The tenant has been deleted"
TOO_MUCH_CODE: Final = (
    b"OOM The tenant's scripts and functions would pass its limit code-size, which is %d bytes"
)
OUT_OF_MEMORY: Final = b"OOM command not allowed when used memory > 'maxmemory'."


class ReplyError(Exception):
    """Ends a command. `text` is the error reply, and starts with a code such as ERR."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.text = text


class ProtocolError(ReplyError):
    """Input that is not valid RESP. The client gets the error, and its connection is closed."""


class FileReplyError(ReplyError):
    """A worker's FileError, as the supervisor gets it. `details` has its kind, path and offset."""

    def __init__(self, text: bytes, details: tuple[str, bytes, int]) -> None:
        super().__init__(text)
        self.details = details


def wrong_arity(command: bytes) -> ReplyError:
    return ReplyError(b"ERR wrong number of arguments for '" + command + b"' command")


def misused_subcommand(command: bytes, subcommand: bytes) -> ReplyError:
    return ReplyError(
        b"ERR unknown subcommand or wrong number of arguments for '%b'. Try %b HELP."
        % (subcommand[:128], command)
    )


def log_refusal(cause: str) -> bytes:
    """The error for a write that the log cannot take. With no cause there is none."""
    return LOG_UNWRITABLE + b": " + cause.encode() if cause else b""
