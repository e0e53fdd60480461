"""The text of the cached scripts. It is kept here once, and workers fetch what they run."""

from shardkv.engine.shared_state import LOADED_SCRIPTS, SEEN_SCRIPTS, SharedState, scoped


class ScriptTexts:
    """One namespace's. A text stays for as long as one of its two topics lists the SHA-1."""

    def __init__(self, shared: SharedState, tenant: int) -> None:
        self.size = 0
        self._texts: dict[bytes, bytes] = {}
        topics = [scoped(topic, tenant) for topic in (LOADED_SCRIPTS, SEEN_SCRIPTS)]
        self._listings = [shared.topic(topic) for topic in topics]
        for topic in topics:
            shared.listen(topic, self._drop_unlisted)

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
