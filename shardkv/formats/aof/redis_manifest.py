"""The manifest that Redis 7 and later keep in `appendonlydir`."""

from shardkv.formats.errors import FormatError, quote
from shardkv.protocol.words import split_words


def manifest_files(text: bytes) -> list[str]:
    """The names of the files to load, in order: the base if there is one, then the logs."""
    bases: list[str] = []
    logs: list[str] = []
    for number, line in enumerate(text.split(b"\n"), 1):
        if not line.strip() or line.startswith(b"#"):
            continue
        name, role = _parse_line(line, number)
        if role == b"b":
            bases.append(name)
        elif role == b"i":
            logs.append(name)
    names = bases + logs
    if not names or len(bases) > 1 or len(set(names)) < len(names):
        raise FormatError("corrupt: it must name at most one base, each log once, and some file")
    return names


def _parse_line(line: bytes, number: int) -> tuple[str, bytes]:
    try:
        words = split_words(line)
        fields = dict(zip(words[::2], words[1::2], strict=True))
    except ValueError:
        fields = {}
    name = fields.get(b"file", b"")
    role = fields.get(b"type", b"")
    is_plain_name = name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name
    if not is_plain_name or role not in (b"b", b"i", b"h"):  # h: a leftover from before a rewrite
        raise FormatError(f"corrupt at line {number}: {quote(line)}")
    return name.decode(errors="surrogateescape"), role
