"""The holds that a shard's log must go on showing, however often it is rewritten.

A hold whose part ends a log is in doubt at the next load, which looks for the other parts in their
workers' logs. A rewrite may have dropped one of those logs. So each new log begins with a note for
every hold that could still end a peer's log, which is the last hold shared with that peer.
"""

from shardkv.formats.aof.annotations import commit_annotation, hold_shown_by, workers_of


class LastHolds:
    def __init__(self) -> None:
        self._by_peer: dict[int, bytes] = {}

    def see(self, annotation: bytes) -> None:
        """Take in a note of the log. Those that concern no hold are ignored."""
        hold = hold_shown_by(annotation)
        for peer in workers_of(hold):
            self._by_peer.pop(peer, None)  # The dict then keeps the holds in their order.
            self._by_peer[peer] = hold

    def annotations(self) -> list[bytes]:
        """The notes for a new log, oldest first."""
        return [commit_annotation(hold) for hold in dict.fromkeys(self._by_peer.values())]
