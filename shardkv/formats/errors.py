"""What can be wrong with a file or a payload."""


class FormatError(Exception):
    """Its text is the cause in plain words, for the caller to put after the file's name."""


def unsupported(what: str) -> FormatError:
    return FormatError(f"holds {what}, which shardkv does not support")


def quote(text: bytes, limit: int = 64) -> str:
    """Make a name from the input safe to print."""
    return repr(text[:limit])[1:]
