"""Just enough of a client to see exactly what a server sends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Error:
    text: str


class Push(list):
    pass


def word(value):
    return value if isinstance(value, bytes) else str(value).encode()


def encode(*words):
    words = [word(value) for value in words]
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)


def read_reply(stream):
    """A status is a str, a bulk is bytes, and an error is an Error."""
    line = stream.readline()
    if not line.endswith(b"\r\n"):
        raise ConnectionError("the connection was closed")
    marker, text = chr(line[0]), line[1:-2]
    if marker == "_" or (marker in "$*" and text == b"-1"):
        return None
    match marker:
        case "+":
            return text.decode(errors="backslashreplace")
        case "-":
            return Error(text.decode(errors="backslashreplace"))
        case ":" | "(":
            return int(text)
        case ",":
            return float(text)
        case "#":
            return text == b"t"
        case "$":
            return stream.read(int(text) + 2)[:-2]
        case "=":
            return stream.read(int(text) + 2)[4:-2]
        case "%":
            return {read_reply(stream): read_reply(stream) for _ in range(int(text))}
    items = [read_reply(stream) for _ in range(int(text))]
    return {"*": list, "~": set, ">": Push}[marker](items)
