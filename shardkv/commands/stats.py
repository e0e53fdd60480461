"""One process's counters. INFO adds them up."""

from typing import Final, final

from mypy_extensions import i64

_ERROR_KINDS_LIMIT: Final = 128


@final
class CommandStats:
    def __init__(self) -> None:
        self.calls: i64 = 0
        self.seconds = 0.0
        self.rejected: i64 = 0
        self.failed: i64 = 0

    def add(self, seconds: float) -> None:
        self.calls += 1
        self.seconds += seconds


@final
class Stats:
    def __init__(self, commands: int) -> None:
        self.by_command = [CommandStats() for _ in range(commands)]
        self.errors: dict[bytes, int] = {}
        self.error_replies: i64 = 0
        self.access_denied: dict[bytes, int] = {}  # by the reason that ACL LOG gives
        self.connections: i64 = 0
        self.rejected_connections: i64 = 0
        self.bytes_in: i64 = 0
        self.bytes_out: i64 = 0
        self.reads: i64 = 0
        self.writes: i64 = 0
        self.input_limit_closes: i64 = 0
        self.output_limit_closes: i64 = 0

    def count_error(self, text: bytes) -> None:
        self.error_replies += 1
        code, space, _ = text[:32].partition(b" ")
        if not space:
            code = b"ERR"
        if code in self.errors or len(self.errors) < _ERROR_KINDS_LIMIT:
            self.errors[code] = self.errors.get(code, 0) + 1
