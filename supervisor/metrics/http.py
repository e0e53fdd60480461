"""The HTTP port of /metrics and /healthz. Each connection carries one small request."""

import contextlib
import logging
from dataclasses import dataclass
from http import HTTPStatus

import trio
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector

from shardkv.commands.admin.server import Server
from shardkv.commands.admin.stats_collector import report_for
from shardkv.engine.shared_state import CONDITIONS
from shardkv_supervisor.metrics.series import Series
from shardkv_supervisor.system.listening_sockets import Listener

_log = logging.getLogger("shardkv")

_LARGEST_REQUEST = 8192  # bytes
_LONGEST_EXCHANGE = 5  # seconds
_MOST_CONNECTIONS = 16
_TEXT = "text/plain; charset=utf-8"


@dataclass
class _OneFamily(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


class MetricsPort:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._exchanges: list[trio.CancelScope] = []

    async def serve(self, listeners: list[Listener]) -> None:
        sockets = [trio.socket.from_stdlib_socket(listener.socket) for listener in listeners]
        await trio.serve_listeners(self.converse, [trio.SocketListener(each) for each in sockets])

    async def converse(self, stream: trio.abc.Stream) -> None:
        if len(self._exchanges) >= _MOST_CONNECTIONS:
            # Close the oldest, so that idle connections cannot shut out a health check.
            self._exchanges.pop(0).cancel()
        with trio.move_on_after(_LONGEST_EXCHANGE) as exchange:
            self._exchanges.append(exchange)
            try:
                await stream.send_all(await self._response(await _read_head(stream)))
            except trio.BrokenResourceError:
                pass
            except Exception:
                _log.exception("a request on metrics-port failed unexpectedly")
        with contextlib.suppress(ValueError):
            self._exchanges.remove(exchange)

    async def _response(self, head: bytes) -> bytes:
        if len(head) > _LARGEST_REQUEST:
            return _message(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        match head.partition(b"\n")[0].split():
            case [b"GET" | b"HEAD" as method, target, _]:
                response = await self._get(target.partition(b"?")[0])
                headers, end, _ = response.partition(b"\r\n\r\n")
                return response if method == b"GET" else headers + end
            case [_, _, _]:
                return _message(HTTPStatus.NOT_IMPLEMENTED)
        return _message(HTTPStatus.BAD_REQUEST)

    async def _get(self, path: bytes) -> bytes:
        if path == b"/metrics":
            return _message(HTTPStatus.OK, await self._page(), CONTENT_TYPE_LATEST)
        if path != b"/healthz":
            return _message(HTTPStatus.NOT_FOUND)
        faults = "".join(f"{fault}\n" for fault in self._faults()).encode()
        return _message(HTTPStatus.SERVICE_UNAVAILABLE if faults else HTTPStatus.OK, faults)

    async def _page(self) -> bytes:
        """With many tenants it takes a while, so other work runs between its families."""
        report = await report_for(self._server, None, by_tenant=True)
        parts = []
        for family in Series(self._server, report).collect():
            parts.append(generate_latest(_OneFamily(family)))
            await trio.lowlevel.checkpoint()
        return b"".join(parts)

    def _faults(self) -> list[str]:
        """The reasons why the server is unhealthy.

        A busy worker is not one, since restarting the server for a slow command would do more harm.
        """
        server = self._server
        unready = [shard for shard in server.shards() if shard.state in ("loading", "down")]
        faults = [f"worker-{shard.number} is {shard.state}" for shard in unready]
        if not server.proxy_pid():
            faults.append("the proxy is down")
        if not faults and b"loading" in server.shared.topic(CONDITIONS):
            faults.append("the server is loading")
        return faults


async def _read_head(stream: trio.abc.Stream) -> bytes:
    head = b""
    while len(head) <= _LARGEST_REQUEST and b"\n\r\n" not in head and b"\n\n" not in head:
        more = await stream.receive_some(2 * _LARGEST_REQUEST)
        if not more:
            break
        head += more
    return head


def _message(status: HTTPStatus, body: bytes = b"", content_type: str = _TEXT) -> bytes:
    body = body or f"{status.phrase}\n".encode()
    return (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {content_type}\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    ).encode() + body
