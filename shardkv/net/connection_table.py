"""The connections of one process, the queues that a turn works through, and their limits."""

from typing import Any, Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.read_ahead import Prefetcher
from shardkv.engine.shared_state import KILLED, SETTINGS, SharedState
from shardkv.engine.surroundings import Clients
from shardkv.ipc.scoreboard import DELIVERY_BEHIND, Scoreboard
from shardkv.net.connection_state import WAITING_FOR_GATE, ConnectionState
from shardkv.net.poller import Poller
from shardkv.net.supervisor_link import SupervisorLink
from shardkv.store.keyspace import Keyspace

_KILLS_KEPT: Final = 32
_LARGEST: Final = 1 << 62

_SHORT_TURN: Final = 0.005  # Seconds.
_SHORT_TURNS: Final = 2000


@final
class ConnectionTable(Clients):
    def __init__(
        self,
        shared: SharedState,
        poller: Poller,
        supervisor: SupervisorLink,
        scoreboard: Scoreboard,
    ) -> None:
        self.by_id: dict[int, ConnectionState] = {}
        self.runnable: list[ConnectionState] = []
        self.unsent: list[ConnectionState] = []
        self.postponed: dict[ConnectionState, None] = {}
        self.poller = poller
        self.supervisor = supervisor
        self.prefetcher = Prefetcher()
        self.bulk_limit: i64 = 0
        self.input_limit: i64 = 0
        self.least_output_limit: i64 = 0
        self._shared = shared
        self._scoreboard = scoreboard
        self._this_turn: list[ConnectionState] = []  # In reverse order.
        self._short_turns: i64 = 0  # How many are still to come.
        self._kills: list[set[int]] = []
        shared.listen(SETTINGS, self._apply_limits)
        shared.listen(KILLED, self._kill_clients)
        self._apply_limits(None)

    # The turn

    def run_requests(self, keyspace: Keyspace) -> None:
        """Advance each runnable connection once."""
        if self.runnable:
            left_over = self._this_turn  # A turn inside a script goes on with the outer turn's.
            self.runnable.reverse()
            self.runnable += left_over
            self._this_turn = self.runnable
            self.runnable = left_over
            left_over.clear()
            self._prefetch(keyspace)
        is_short = self._short_turns > 0 and len(self._this_turn) > 0
        began = 0.0
        if is_short:
            self._short_turns -= 1
            began = time()
        while self._this_turn:
            connection = self._this_turn.pop()
            connection.is_runnable = False
            connection.advance()
            if is_short and time() - began > _SHORT_TURN:
                self.end_turn_early()

    def keep_turns_short(self) -> None:
        """For a while. Workers with long turns would never be ready for a hold at the same time."""
        self._short_turns = _SHORT_TURNS

    def end_turn_early(self) -> None:
        """The clients that have yet to run in this turn go first in the next."""
        self._this_turn.reverse()
        self.runnable = self._this_turn + self.runnable
        self._this_turn = []

    def send_replies(self) -> list[ConnectionState]:
        """Gives the connections that it has dealt with."""
        unsent = self.unsent
        self.unsent = []
        for connection in unsent:
            connection.is_unsent = False
            if not connection.running:
                try:
                    connection.flush()
                except Exception:
                    connection.fail()
        return unsent

    def withhold_writers(self) -> list[ConnectionState]:
        """Take those whose writes are not in the log out of `unsent`."""
        writers = [connection for connection in self.unsent if len(connection.unlogged)]
        self.unsent = [connection for connection in self.unsent if not len(connection.unlogged)]
        return writers

    def delivery_is_behind(self) -> bool:
        return self._scoreboard.get(DELIVERY_BEHIND) != 0

    def was_killed(self, client_id: int) -> bool:
        """A client that was between processes when it was killed is caught on arrival."""
        return any(client_id in killed for killed in self._kills)

    # Clients

    def calls(self) -> list[Any]:
        return [each for each in self.by_id.values() if not each.closed and not each.killed]

    def find(self, client_id: int) -> Any:
        return self.by_id.get(client_id)

    def push(self, client_id: int, resp2: bytes, resp3: bytes) -> None:
        connection = self.by_id.get(client_id)
        if connection is not None:
            connection.push(resp2, resp3)

    def close_all_of(self, tenant: int) -> None:
        for connection in self.by_id.values():
            if connection.client.tenant == tenant:
                connection.kill()

    def retry_postponed(self) -> None:
        for connection in self.postponed:
            if connection.state == WAITING_FOR_GATE:
                connection.resume()
        self.postponed.clear()

    # Internals

    def _prefetch(self, keyspace: Keyspace) -> None:
        if len(self._this_turn) > 1:
            by_index = keyspace.by_index
            for connection in self._this_turn:
                self.prefetcher.add_first(by_index[connection.client.db], connection.parser)
            self.prefetcher.finish()

    def _kill_clients(self, key: bytes | None) -> None:
        ids: set[int] = set(self._shared.topic(KILLED)[b""])
        self._kills = self._kills[-_KILLS_KEPT:] + [ids]
        for client_id in ids:
            connection = self.by_id.get(client_id)
            if connection is not None:
                connection.kill()

    def _apply_limits(self, key: bytes | None) -> None:
        settings = self._shared.settings
        self.bulk_limit = min(settings.proto_max_bulk_len, _LARGEST)
        self.input_limit = min(settings.client_query_buffer_limit, _LARGEST)
        hard_limits = [limits[0] for limits in settings.client_output_buffer_limit.values()]
        self.least_output_limit = min(_LARGEST, *[limit or _LARGEST for limit in hard_limits])
        for connection in self.by_id.values():
            connection.parser.bulk_limit = self.bulk_limit
