"""Clients as a worker has them: with their sockets on loan, or for one relayed batch."""

from time import monotonic_ns
from typing import TYPE_CHECKING, Final, final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.commands.connection.options import end_request
from shardkv.engine.blocking import stop_waiting
from shardkv.engine.call import BLOCKED, DONE, ELSEWHERE, FOR_SERVER, HELD, NEEDS_HOLD
from shardkv.engine.client import CLOSING, PINNED, Client, client_from
from shardkv.engine.command import BLOCKING, MAY_WRITE, WRITE
from shardkv.engine.dispatch import execute, reject
from shardkv.engine.registry import look_up
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, BufferChunk, Closed, RelayBatch, WantHold
from shardkv.net.connection import FREE, LEAVING, Connection

if TYPE_CHECKING:
    from shardkv.worker.worker import Worker

_BATCH_OUTPUT: Final = 65536
_PIECE_SIZE: Final = 131072


class WorkerConnection(Connection):
    def __init__(self, worker: "Worker", client: Client) -> None:
        super().__init__(worker, client)
        self.worker = worker
        self._verdict: i64 = DONE
        worker.connections[client.id] = self

    def divert(self, verdict: i64) -> None:
        if verdict == ELSEWHERE:
            self.again = True
            self.parked = LEAVING
        elif verdict == NEEDS_HOLD:
            self._want_hold()
        elif verdict == HELD:
            self.parked = HELD
            self.took_hold = False
            self._verdict = DONE
            self.worker.wanting_holds[0] = self
            self.worker.end_turn_early()
        else:
            if verdict == FOR_SERVER and self.command.flags & BLOCKING:
                self.worker.commit()  # WAITAOF has the supervisor sync what this turn has written
            super().divert(verdict)

    def after_request(self) -> None:
        if not self.worker.owns(self.client.db):
            self.parked = LEAVING

    def run_under_hold(self) -> None:
        """Run the request that asked for the hold. Its reply waits for `finish_hold`."""
        self.running = True
        self.worker.held_workers = {self.worker.placement[db] for db in self.reach}
        self.reply_start = self.reply.size()
        if not self.closed and not self.killed:
            self._verdict = execute(self, self.name, self.args)

    def finish_hold(self, error: bytes) -> None:
        self.running = False
        self.resume()
        if self._verdict != DONE:
            self.again = True  # a pause began meanwhile
        else:
            if error:
                self.drop_reply()
                self.refuse_unlogged(error)
                self.reply.error(error)
            end_request(self)
        self.after_request()

    def refuse_unlogged(self, error: bytes) -> None:
        """Put an error in place of the replies to writes that are not in the log."""
        replies = self.reply.take()
        done: i64 = 0
        for at in range(i64(0), len(self.unlogged), 2):
            start = self.unlogged[at]
            end = min(self.unlogged[at + 1], i64(len(replies)))
            if start < end:
                self.reply.raw(replies[done:start])
                self.reply.error(error)
                self.worker.stats.count_error(error)
                done = end
        self.reply.raw(replies[done:])
        self.forget_writes()

    def forget_writes(self) -> None:
        if len(self.unlogged):
            self.unlogged = vec[i64]()

    def send_output_ahead(self, proxy: Link) -> None:
        for piece in self.output_buffer().drain(_PIECE_SIZE):
            proxy.send(BufferChunk(self.client.id, b"", piece))

    def _want_hold(self) -> None:
        worker = self.worker
        workers = {worker.placement[db] for db in self.reach} | {int(worker.number)}
        flags = self.command.flags
        for words in self.client.queue:
            flags |= look_up(worker.commands, words[0], words[1:2]).flags
        writes = flags & (WRITE | MAY_WRITE) != 0
        self.parked = NEEDS_HOLD
        ticket = worker.expect(self._hold_refused)
        worker.wanting_holds[ticket] = self
        worker.supervisor.send(WantHold(ticket, sorted(workers), writes))

    def _hold_refused(self, answer: Answer) -> None:
        del self.worker.wanting_holds[answer.ticket]
        if not self.closed:
            self.reply_start = self.reply.size()
            reject(self, answer.error)
            end_request(self)
            self.resume()


@final
class LentConnection(WorkerConnection):
    """Its socket is here until it selects another worker's db, or starts to get pushes."""

    def after_request(self) -> None:
        if self.client.mode & PINNED or not self.worker.owns(self.client.db):
            self.parked = LEAVING

    def input_ran_out(self) -> None:
        super().input_ran_out()
        if self.client.mode & PINNED:
            self.parked = LEAVING

    def flush(self) -> None:
        self.forget_writes()
        super().flush()
        proxy = self.worker.proxy
        if self.parked == LEAVING and not self.closed:
            if proxy is None:
                self.worker.stranded[self] = None
            else:
                self.hand_over(proxy)
                del self.worker.connections[self.client.id]
                self.closed = True

    def send_buffers_ahead(self, link: Link) -> None:
        self.send_output_ahead(link)
        while self.parser.unread_size() > _PIECE_SIZE:
            link.send(BufferChunk(self.client.id, self.parser.take_unread(_PIECE_SIZE), b""))

    def forget(self) -> None:
        super().forget()
        self.worker.stranded.pop(self, None)
        if self.worker.proxy is not None:
            self.worker.proxy.send(Closed(self.client.id))


@final
class RelayedConnection(WorkerConnection):
    """One relayed batch. The socket stays in the proxy."""

    def __init__(self, worker: "Worker", batch: RelayBatch) -> None:
        super().__init__(worker, client_from(batch.client))
        self.turn_output = _BATCH_OUTPUT
        self.parser.name = batch.name
        self.parser.args = self._first_args = batch.args
        self.parser.feed(batch.more)
        self.again = True
        self._stamp = 0
        self._started = False
        self.wake()

    def advance(self) -> None:
        # Its replies must come before the pushes that its own commands cause.
        if self.client.mode & PINNED and not self.parked and not self._stamp:
            self._stamp = monotonic_ns()
        self._started = True
        super().advance()

    def about_to_run(self) -> None:
        if self.client.mode & PINNED and not self.reply.size():
            self._stamp = monotonic_ns()

    def resume(self) -> None:
        if self.parked != BLOCKED:
            self._stamp = monotonic_ns() if self.client.mode & PINNED else 0
        super().resume()

    def divert(self, verdict: i64) -> None:
        # Only a worker that holds the socket sees a disconnect in time to keep an element back.
        # If the batch began with this request, the proxy had its reasons not to lend it.
        needs_socket = verdict == BLOCKED and self.parser.args is not self._first_args
        if verdict != HELD and (needs_socket or verdict == FOR_SERVER or self.reply.size()):
            stop_waiting(self)
            verdict = ELSEWHERE
        super().divert(verdict)

    def end_batch(self) -> None:
        """Unless it is waiting for something, send the batch back."""
        waiting = self.parked not in (FREE, LEAVING) or not self._started
        if self.closed or (waiting and not self.killed):
            return
        stop_waiting(self)
        if self.again:
            self.parser.put_back()
        if self.killed:
            self.client.mode |= CLOSING  # a reply may be missing
        if self.reply.size() > _PIECE_SIZE and self.worker.proxy is not None:
            self.send_output_ahead(self.worker.proxy)
        self.closed = True
        del self.worker.connections[self.client.id]
        self.worker.ended_batches.append(
            (self._stamp, self.client.export(), self.reply.take(), self.parser.take_unread())
        )

    def input_ran_out(self) -> None:
        """The proxy has the rest."""
