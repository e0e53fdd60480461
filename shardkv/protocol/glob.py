"""The glob patterns of KEYS, SCAN, PSUBSCRIBE, CONFIG GET and ACL rules."""

from typing import Final

from mypy_extensions import i64

_STAR: Final = 0x2A
_DASH: Final = 0x2D
_QUESTION_MARK: Final = 0x3F
_OPEN: Final = 0x5B
_BACKSLASH: Final = 0x5C
_CLOSE: Final = 0x5D
_CARET: Final = 0x5E
_MISMATCH: Final = -1
_MOST_STARS: Final = 1000  # as in Redis, a pattern with more separate stars matches nothing


def matches(pattern: bytes, text: bytes, fold_case: bool = False) -> bool:
    """Whether all of `text` matches, in at most len(pattern) * len(text) steps."""
    pattern_end: i64 = len(pattern)
    text_end: i64 = len(text)
    if text_end == 0:
        # KEYS and SCAN list the empty key for a lone star, but not for `**`.
        return pattern_end == 0 or pattern == b"*"
    at: i64 = 0
    index: i64 = 0
    # After a mismatch only the latest star is retried, with one more byte. Retrying an earlier star
    # could find no match that this misses.
    after_star: i64 = _MISMATCH
    star_reach: i64 = 0
    stars: i64 = 0
    while index < text_end:
        following: i64 = _MISMATCH
        if at < pattern_end:
            symbol: i64 = pattern[at]
            byte: i64 = text[index]
            if symbol == _STAR:
                at += 1
                if at == pattern_end:
                    return True
                if pattern[at] != _STAR:
                    stars += 1
                    if stars > _MOST_STARS:
                        return False
                after_star = at
                star_reach = index
                continue
            if symbol == _QUESTION_MARK:
                following = at + 1
            elif symbol == _OPEN:
                following = _past_class(pattern, at + 1, byte, fold_case)
            else:
                if symbol == _BACKSLASH and at + 1 < pattern_end:
                    at += 1
                    symbol = pattern[at]
                if symbol == byte or (fold_case and _lower(symbol) == _lower(byte)):
                    following = at + 1
        if following != _MISMATCH:
            at = following
            index += 1
        elif after_star != _MISMATCH:
            at = after_star
            star_reach += 1
            index = star_reach
        else:
            return False
    while at < pattern_end and pattern[at] == _STAR:
        at += 1
    return at == pattern_end


def _past_class(pattern: bytes, at: i64, byte: i64, fold_case: bool) -> i64:
    """Match `byte` against the `[...]` class whose content starts at `at`.

    Returns the position after the class, or _MISMATCH. As in Redis, the `]` may be missing.
    """
    end: i64 = len(pattern)
    negated = at < end and pattern[at] == _CARET
    if negated:
        at += 1
    listed = False
    while at < end:
        first: i64 = pattern[at]
        at += 1
        if first == _CLOSE:
            break
        if first == _BACKSLASH and at < end:
            escaped: i64 = pattern[at]
            listed = listed or escaped == byte
            at += 1
        elif at + 1 < end and pattern[at] == _DASH:
            listed = listed or _in_range(first, pattern[at + 1], byte, fold_case)
            at += 2
        else:
            listed = listed or _in_range(first, first, byte, fold_case)
    if listed == negated:
        return _MISMATCH
    return at


def _in_range(low: i64, high: i64, byte: i64, fold_case: bool) -> bool:
    # Redis compares signed chars, so 0x80 to 0xff sort before 0x00.
    if low ^ 0x80 > high ^ 0x80:
        low, high = high, low
    if fold_case:
        low = _lower(low)
        high = _lower(high)
        byte = _lower(byte)
    return low ^ 0x80 <= byte ^ 0x80 <= high ^ 0x80


def _lower(byte: i64) -> i64:
    return byte + 0x20 if 0x41 <= byte <= 0x5A else byte
