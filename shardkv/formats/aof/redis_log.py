"""Reading the commands of Redis's own append-only files, which have no checksums."""

import re
from typing import Final, final

from mypy_extensions import i64

from shardkv.formats.errors import FormatError
from shardkv.formats.source import Source
from shardkv.protocol.numbers import as_int
from shardkv.protocol.reply import ARRAY, BULK

_LINE_LIMIT: Final = 1024
_COMMENT: Final = 35
_CRLF: Final = b"\r\n"
_TORN_LINE: Final = re.compile(rb"(?:[*$]\d*|#[ -~]*)?\r?\0*")
_COMMAND_START: Final = re.compile(rb"\r\n\*\d{1,9}\r\n\$\d{1,2}\r\n[A-Za-z]+\r\n")


@final
class LogReader:
    """Stricter than a client's parser, since the syntax is all that can show damage."""

    def __init__(self, source: Source) -> None:
        self.start: i64 = source.position  # of the last command
        self.torn = False  # the log ended in part of a command, or in NUL padding
        self._source = source

    def next(self) -> list[bytes] | None:
        """A command's words, name first. None at the end."""
        source = self._source
        while source.remaining() and not self.torn:
            self.start = source.position
            line = source.line(_LINE_LIMIT)
            if line[0] != _COMMENT or not line.endswith(_CRLF):
                return self._command(line)
        return None

    def _command(self, header: bytes) -> list[bytes] | None:
        source = self._source
        count = self._number(header, ARRAY, 1)
        words: list[bytes] = []
        while len(words) < count and not self.torn:
            length = self._number(source.line(_LINE_LIMIT), BULK, 0)
            if length > source.remaining():
                self._rule_out_damaged_length()
            elif not self.torn:
                words.append(source.take(length))
                ending = source.line(2)
                if ending != _CRLF:
                    self._expect_torn(ending)
        return None if self.torn else words

    def _number(self, line: bytes, marker: i64, least: i64) -> i64:
        if line.endswith(_CRLF) and line[0] == marker:
            number = as_int(line[1:-2])
            if number is not None and number >= least:
                return number
        self._expect_torn(line)
        return 0

    def _expect_torn(self, line: bytes) -> None:
        if not _TORN_LINE.fullmatch(line) or not self._source.only_padding_left():
            raise FormatError(f"corrupt: the command at byte {self.start} is malformed")
        self.torn = True

    def _rule_out_damaged_length(self) -> None:
        """A word that runs past the end is torn, unless further commands lie within it."""
        while self._source.remaining():
            if _COMMAND_START.search(self._source.block()):
                raise FormatError(f"corrupt: the command at byte {self.start} has a wrong length")
        self.torn = True
