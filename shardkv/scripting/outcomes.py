"""What Python answers to Lua: a value alone, or a value and one of these outcomes."""

from typing import Final

OK: Final = 1
STATUS: Final = 2
ERROR: Final = 3
BAD_WORDS: Final = 4
NO_ROOM: Final = 5
STOPPED: Final = 6
SEVERAL: Final = 7

BY_NAME: Final = {
    b"OK": OK,
    b"STATUS": STATUS,
    b"ERROR": ERROR,
    b"BAD_WORDS": BAD_WORDS,
    b"NO_ROOM": NO_ROOM,
    b"SEVERAL": SEVERAL,
}


class BadInput(Exception):
    """Becomes an error at the script's line."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.text = text
