"""Durations and points in time, as an operator writes and reads them."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from shardkv.config.kinds import Word

_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_NAMES = {
    "week": "w",
    "day": "d",
    "hour": "h",
    "minute": "m",
    "min": "m",
    "second": "s",
    "sec": "s",
}
_TERM = rf"([0-9]{{1,9}}) ?(?:({'|'.join(_NAMES)})s?|([wdhms])) ?"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)

LAST_TIME = 253_402_300_799_999  # The end of the year 9999, in Unix milliseconds.


class Duration(Word[int]):
    """It is kept in seconds. It needs a unit, since a bare 24 could be meant as hours."""

    syntax = "DURATION"

    def read(self, word: str) -> int:
        seconds = 0 if word.lower() in ("0", "no", "off") else _seconds_in(word)
        if seconds is None:
            raise ValueError("argument must be 0, or a duration such as 90s, 30m, 24h or 7d")
        return seconds

    def show(self, value: int) -> str:
        unit = next(unit for unit in "hms" if value % _UNITS[unit] == 0)
        return f"{value // _UNITS[unit]}{unit}" if value else "0"


def parse_time(text: str) -> int:
    """Unix milliseconds; or, for a time such as `10m ago`, minus the milliseconds since then.

    ISO 8601 without a zone is local time. Raises ValueError.
    """
    text = text.strip()
    if text.lower().endswith("ago") and (seconds := _seconds_in(text[:-3])) is not None:
        return -seconds * 1000
    try:
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
            time = int(Decimal(text) * 1000)
        else:
            time = (datetime.fromisoformat(text).astimezone() - _EPOCH) // _MILLISECOND
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not Unix seconds, ISO 8601 (2026-03-01T14:30:00Z), or like '10m ago'"
        ) from None
    if time > LAST_TIME:
        raise ValueError(f"{text} is after the year 9999: a number counts seconds")
    return max(time, 1)


def format_time(time: int) -> str:
    """ISO 8601 in UTC, which `parse_time` reads back exactly."""
    moment = _EPOCH + min(max(time, 0), LAST_TIME) * _MILLISECOND
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _seconds_in(text: str) -> int | None:
    text = text.lower()
    if len(text) > 64 or not re.fullmatch(f"(?:{_TERM})+", text):
        return None
    terms = re.findall(_TERM, text)
    seconds = sum(int(count) * _UNITS[_NAMES.get(name, unit)] for count, name, unit in terms)
    return seconds if seconds < 10**9 else None
