"""The record of refused commands and logins, behind ACL LOG."""

from collections import deque
from itertools import islice
from typing import Any, Final, final

_GROUPED_WITHIN: Final = 60_000  # milliseconds
_GROUPED_AMONG: Final = 10  # latest entries
_LONGEST_TEXT: Final = 4096  # anyone can fail to log in, with a name of any length


@final
class Denial:
    """`subject` is the reason, the context, the object and the user's name."""

    def __init__(
        self, subject: list[bytes], client: bytes, created: float, updated: float, count: int = 1
    ) -> None:
        self.subject = [text[:_LONGEST_TEXT] for text in subject]
        self.client = client[:_LONGEST_TEXT]
        self.created = created  # milliseconds since the epoch
        self.updated = updated
        self.count = count
        self.id = 0

    def export(self) -> list[Any]:
        return [self.subject, self.client, self.created, self.updated, self.count]


@final
class DenialLog:
    """Newest first. A denial like a recent one only adds to its count."""

    def __init__(self) -> None:
        self.entries: deque[Denial] = deque()
        self._next_id = 0

    def add(self, denial: Denial, limit: int) -> None:
        known = self._recent_like(denial)
        if known is None:
            denial.id = self._next_id
            self._next_id += 1
        else:
            self.entries.remove(known)
            denial.id = known.id
            denial.count += known.count
            denial.created = min(denial.created, known.created)
        self.entries.appendleft(denial)
        while len(self.entries) > limit:
            self.entries.pop()

    def drain(self) -> list[list[Any]]:
        """Hand the entries over, as arguments for Denial."""
        exported = [denial.export() for denial in self.entries]
        self.entries.clear()
        return exported

    def _recent_like(self, denial: Denial) -> Denial | None:
        for known in islice(self.entries, _GROUPED_AMONG):
            recent = denial.created - known.updated <= _GROUPED_WITHIN
            if recent and known.subject == denial.subject:
                return known
        return None
