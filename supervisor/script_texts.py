"""The text of the cached scripts. It is kept here once, and workers fetch what they run."""

from shardkv.engine.shared_state import LOADED_SCRIPTS, SEEN_SCRIPTS, SharedState


class ScriptTexts:
    """A text stays for as long as one of the two topics lists its SHA-1."""

    def __init__(self, shared: SharedState) -> None:
        self.size = 0
        self._texts: dict[bytes, bytes] = {}
        self._listings = [shared.topic(LOADED_SCRIPTS), shared.topic(SEEN_SCRIPTS)]
        shared.listen(LOADED_SCRIPTS, self._drop_unlisted)
        shared.listen(SEEN_SCRIPTS, self._drop_unlisted)

    def get(self, sha: bytes) -> bytes | None:
        return self._texts.get(sha)

    def add(self, sha: bytes, text: bytes) -> None:
        if sha not in self._texts:
            self._texts[sha] = text
            self.size += len(text)

    def _drop_unlisted(self, changed: bytes | None) -> None:
        for sha in list(self._texts) if changed is None else [changed]:
            if not any(sha in listing for listing in self._listings):
                self.size -= len(self._texts.pop(sha, b""))
