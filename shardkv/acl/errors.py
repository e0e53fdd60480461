"""Why a rule cannot be taken."""

from typing import Final

BAD_SYNTAX: Final = b"Syntax error"
UNKNOWN_NAME: Final = b"Unknown command or category name in ACL"


class RuleError(Exception):
    """`rule` is the one at fault, if one is. It may hold a password, so no log may show it."""

    def __init__(self, reason: bytes, rule: bytes = b"") -> None:
        super().__init__(reason)
        self.reason = reason
        self.rule = rule
