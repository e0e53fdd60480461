"""The record of refused commands and logins, behind ACL LOG."""

from collections import deque
from itertools import islice
from typing import Any, Final, final

_GROUPED_WITHIN: Final = 60_000  # milliseconds
_GROUPED_AMONG: Final = 10  # Only this many of the latest entries are searched for a match.
_LONGEST_TEXT: Final = 4096  # Text is cut, since anyone can try to log in with a huge name.


@final
class Denial:
    """One entry of ACL LOG. `subject` is its reason, context, object and user name."""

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
    """The entries, newest first. A denial that repeats a recent one only adds to its count."""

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
        """Remove and return all entries, each as the list of arguments that rebuilds its Denial."""
        exported = [denial.export() for denial in self.entries]
        self.entries.clear()
        return exported

    def _recent_like(self, denial: Denial) -> Denial | None:
        for known in islice(self.entries, _GROUPED_AMONG):
            recent = denial.created - known.updated <= _GROUPED_WITHIN
            if recent and known.subject == denial.subject:
                return known
        return None
