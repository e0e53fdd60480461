"""What the notes on batches say. Each lets a load see that something is missing elsewhere."""

from typing import Final

END_OF_BASE: Final = b"end"


def hold_annotation(hold_id: str, workers: list[int]) -> bytes:
    """What marks the batches of one hold, in the logs of the workers that wrote."""
    return f"{hold_id}@{sum(1 << worker for worker in workers):x}".encode()


def workers_of(annotation: bytes) -> list[int]:
    """None unless it is a hold's note."""
    mask = int(annotation.partition(b"@")[2] or b"0", 16)
    return [worker for worker in range(mask.bit_length()) if mask >> worker & 1]


def continuation_annotation(log_name: str, size: int) -> bytes:
    """What opens a log that goes on where another ended."""
    return f"after {log_name} {size}".encode()


def predecessor_of(annotation: bytes) -> tuple[str, int] | None:
    if not annotation.startswith(b"after "):
        return None
    _, log_name, size = annotation.decode().split()
    return log_name, int(size)
