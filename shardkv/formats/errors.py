"""What can be wrong with a file or a payload."""

from enum import Enum


class Fault(Enum):
    """Why a file cannot be used. Code decides by this, and never by an error's text."""

    CORRUPT = "corrupt"
    CHECKSUM = "checksum"  # Something before the offset is wrong, and nothing says what.
    MISSING = "missing"
    TORN_TAIL = "torn tail"  # A log's last write is unfinished, and may not be dropped.
    NEWER = "newer"
    TOO_FEW_DATABASES = "too few databases"
    TENANTS_DB = "tenant's db"  # An import would give a tenant keys that are not its own.
    UNSUPPORTED = "unsupported"
    UNREPEATABLE = "unrepeatable"  # A logged command cannot be run again.
    REFUSED_LIBRARY = "refused library"
    MEMORY = "memory"
    DESCRIPTORS = "descriptors"
    SYSTEM = "system"  # Any other failure of a system call.


class FormatError(Exception):
    """Its text is the cause in plain words, for the caller to put after the file's name."""

    def __init__(self, text: str, kind: Fault = Fault.CORRUPT) -> None:
        super().__init__(text)
        self.kind = kind


def unsupported(what: str, kind: Fault = Fault.UNSUPPORTED) -> FormatError:
    return FormatError(f"holds {what}, which shardkv does not support", kind)


def quote(text: bytes, limit: int = 64) -> str:
    """Make a name from the input safe to print."""
    return repr(text[:limit])[1:]
