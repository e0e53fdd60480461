"""The other processes, as a worker's commands call them, and the holds that make that possible."""

from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.shared_state import SharedState
from shardkv.ipc.messages import ExtendHold, Forward, Notify, WantHold, WantSwap
from shardkv.ipc.scoreboard import RUNNING, Scoreboard
from shardkv.net.connection_state import ConnectionState
from shardkv.net.connection_table import ConnectionTable
from shardkv.net.peer_stats import ScoreboardPeers
from shardkv.store.execution_context import ExecutionContext
from shardkv.worker.direct_links import DirectLinks
from shardkv.worker.proxy_link import ProxyLink

TAKEN_BY_SCRIPT: Final = 0  # In place of a ticket, for a hold that a script took half-way.


@final
class WorkerPeers(ScoreboardPeers):
    def __init__(
        self,
        shared: SharedState,
        number: i64,
        placement: list[int],
        scoreboard: Scoreboard,
        connections: ConnectionTable,
        proxy: ProxyLink,
        execution: ExecutionContext,
    ) -> None:
        super().__init__(number, placement, scoreboard)
        self._shared = shared
        self._connections = connections
        self._supervisor = connections.supervisor
        self.direct = DirectLinks(number, connections.poller, self._supervisor.link, scoreboard)
        self._proxy = proxy
        self._execution = execution
        self._askers: dict[int, ConnectionState] = {}  # By the ticket of the hold they wait for.
        self._asked: dict[int, set[int]] = {}  # By the same ticket, the workers asked for.
        self._granted: set[int] = set()  # Those of the asker that was taken last.
        self._held: set[int] = set()  # The workers of the hold that this one drives.
        self.driven_command: object = None  # The request's own, such as EXEC for a transaction.
        self.swap_part: Any = None  # See swap.py.

    # Holds

    def ask_for_hold(self, ticket: int, asker: ConnectionState, writes: bool) -> None:
        self._askers[ticket] = asker
        workers = self._asked[ticket] = {self.placement[db] for db in asker.reach} | {
            int(self.number)
        }
        needs_log = not self._shared.settings.unlogged_dbs().issuperset(
            [asker.client.db, *asker.reach]
        )
        self._supervisor.link.send(WantHold(ticket, sorted(workers), writes, needs_log))

    def take_asker(self, ticket: int) -> ConnectionState:
        self._supervisor.withdraw(ticket)
        self._granted = self._asked.pop(ticket, set())
        return self._askers.pop(ticket)

    def join_hold(self) -> None:
        self.holding = True

    def drive(self, dbs: list[int]) -> bool:
        """False if the hold lacks one of these dbs, which is being moved or has been."""
        self._held = {self.placement[db] for db in dbs}
        return self._held <= self._granted and self.frozen.isdisjoint(dbs)

    def leave_hold(self) -> None:
        self.holding = False
        self.driven_command = None
        self._held.clear()
        self.unsent_reply.clear()
        self.drop_savepoint()

    def is_held(self, db: int) -> bool:
        return self.placement[db] in self._held and db not in self.frozen

    def extend_hold(self, client_id: int, db: int, writes: bool) -> None:
        """The db may move during the wait, even to this worker."""
        while True:
            self._supervisor.wait_until(lambda: db not in self.frozen)
            if self.placement[db] == self.number or self.is_held(db):
                return
            self._add_to_hold(client_id, db, writes)

    def _add_to_hold(self, client_id: int, db: int, writes: bool) -> None:
        worker = self.placement[db]
        needs_log = db not in self._shared.settings.unlogged_dbs()
        self._supervisor.ask(lambda ticket: ExtendHold(ticket, worker, writes, needs_log))
        self._held.add(worker)
        if not self.holding:
            asker = self._askers[TAKEN_BY_SCRIPT] = self._connections.by_id[client_id]
            self.holding = asker.took_hold = True

    def swap_by_placement(self, command: object, first: int, second: int) -> bool:
        """A transaction or a script must go on with its dbs where they are."""
        if command is not self.driven_command or self.placement[first] == self.placement[second]:
            return False
        return bool(self._supervisor.ask(lambda ticket: WantSwap(ticket, first, second)))

    # Calls

    def invoke(self, db: int, name: str, args: Any) -> Any:
        return self._forward(self.placement[db], name, args)

    def invoke_directly(self, db: int, name: str, args: Any) -> Any:
        if db in self.frozen:
            return None
        return self.direct.ask(self.placement[db], name, args, self._execution.now)

    def invoke_proxy(self, name: str, args: Any) -> Any:
        self._proxy.send_results()  # A client must not hear what happened before it listened.
        result = self._forward(PROXY_NUMBER, name, args)
        suspended = self._execution.suspend()
        self._proxy.catch_up()  # The next command must see what this one has subscribed to.
        self._execution.resume(suspended)
        return result

    def notify(self, db: int, name: str, args: Any) -> None:
        self._proxy.send(Notify(db, name, args))

    def publish_running(self, running: i64) -> None:
        self.running = running
        self.scoreboard.publish(self.number, RUNNING, running)

    def _forward(self, process: int, name: str, args: Any) -> Any:
        fields = (process, name, args, int(self._execution.now), self._execution.replaying)
        return self._supervisor.ask(lambda ticket: Forward(ticket, *fields))
