"""The notes that a batch's header can have. Each lets a load check the log against other files."""

from typing import Final

END_OF_BASE: Final = b"end"  # It marks the last batch of a base that is made of commands.
JOINING: Final = b"joining"  # It marks the batches in which a db that was `off` is logged whole.
EVERY_SWAP: Final = 1 << 60  # In place of a shard's count of swaps, where all of them count.
_COMMITTED: Final = b"committed "
_SWAP: Final = b"swap "


def hold_annotation(hold_id: str, workers: list[int]) -> bytes:
    """The note on each part of one hold, in the logs of the workers that wrote."""
    return f"{hold_id}@{sum(1 << worker for worker in workers):x}".encode()


def workers_of(annotation: bytes) -> list[int]:
    """The workers that have a part in a hold, if this is the note on one of the parts."""
    if annotation.startswith(_COMMITTED):
        return []
    mask = int(annotation.partition(b"@")[2] or b"0", 16)
    return [worker for worker in range(mask.bit_length()) if mask >> worker & 1]


def commit_annotation(hold: bytes) -> bytes:
    """The note that stands in for a hold's part, once the log that had the part may be dropped."""
    return _COMMITTED + hold


def hold_shown_by(annotation: bytes) -> bytes:
    """For a part and for its stand-in alike, the hold's own note."""
    return annotation.removeprefix(_COMMITTED)


def swap_annotation(number: int) -> bytes:
    """The note on a SWAPDB that counts once the manifest has so many swaps for its shard."""
    return _SWAP + b"%d" % number


def is_uncommitted_swap(annotation: bytes, swaps: int) -> bool:
    return annotation.startswith(_SWAP) and int(annotation.removeprefix(_SWAP)) > swaps


def continuation_annotation(log_name: str, size: int) -> bytes:
    """The first note of a log that goes on where another ended."""
    return f"after {log_name} {size}".encode()


def predecessor_of(annotation: bytes) -> tuple[str, int] | None:
    if not annotation.startswith(b"after "):
        return None
    _, log_name, size = annotation.decode().split()
    return log_name, int(size)
