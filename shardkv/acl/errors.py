"""The error for an invalid ACL rule."""

from typing import Final

BAD_SYNTAX: Final = b"Syntax error"
UNKNOWN_NAME: Final = b"Unknown command or category name in ACL"


class RuleError(Exception):
    """`rule` is the invalid rule, if known. It may hold a password, so it must never be logged."""

    def __init__(self, reason: bytes, rule: bytes = b"") -> None:
        super().__init__(reason)
        self.reason = reason
        self.rule = rule
