"""Converting between the text in settings and the bytes of files and clients, without loss."""

from collections.abc import Sequence

from shardkv.protocol.words import quote, split_words


def to_text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def split_text(line: str) -> list[str]:
    return [to_text(word) for word in split_words(to_bytes(line))]


def join_text(words: list[str]) -> str:
    """The inverse of `split_text`, with quotes only where they are needed."""
    return " ".join(word if _is_bare(word) else to_text(quote(to_bytes(word))) for word in words)


def listed(names: Sequence[str]) -> str:
    """The first few names, for a line that a person reads."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def _is_bare(word: str) -> bool:
    return word != "" and word.isprintable() and not any(char in word for char in " \"'")
