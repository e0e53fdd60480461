"""The listening sockets. The supervisor keeps them, so they outlive any one proxy."""

import contextlib
import errno
import grp
import os
import socket
import stat
from dataclasses import dataclass
from typing import Any

from shardkv.config.settings import Settings
from shardkv.proxy.acceptor import format_address
from shardkv_supervisor.errors import FatalError

METRICS = "metrics"  # The supervisor serves these sockets itself, and the proxy the others.

_WILDCARDS = {"*": "0.0.0.0", "::*": "::"}
_PORTS = {"redis": "port", "tls": "tls_port", METRICS: "metrics_port"}
_SHOWN = {"redis": "{}", "tls": "{} (TLS)", METRICS: "http://{}/metrics"}
# Redis skips an address whose family the kernel lacks, even if it is not marked as optional.
_NO_SUCH_FAMILY = (errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT, errno.ENOPROTOOPT)


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    purpose: str
    place: str  # The address as the log shows it.


def passed_listeners(sockets: list[tuple[socket.socket, str]]) -> list[Listener]:
    """Wrap the sockets that systemd passed. One not named tls or metrics is for plain clients."""
    listeners = []
    for passed, name in sockets:
        purpose = name if name in _SHOWN else "redis"
        address = passed.getsockname()
        place = address if passed.family == socket.AF_UNIX else format_address(address)
        listeners.append(Listener(passed, purpose, _SHOWN[purpose].format(os.fsdecode(place))))
    return listeners


def with_ports_of(passed: list[Listener], settings: Settings) -> Settings:
    ports: dict[str, Any] = {
        _PORTS[listener.purpose]: listener.socket.getsockname()[1]
        for listener in passed
        if listener.socket.family != socket.AF_UNIX
    }
    return settings.adjusted(**ports)


def open_listeners(
    settings: Settings, passed: list[Listener], stack: contextlib.ExitStack
) -> list[Listener]:
    """Open the configured sockets, except for a purpose that systemd has passed a socket for."""
    listeners = list(passed)
    for purpose, directive in _PORTS.items():
        if not any(listener.purpose == purpose for listener in passed):
            listeners += _tcp_listeners(settings, getattr(settings, directive), purpose)
    if settings.unixsocket and not any(each.place == settings.unixsocket for each in passed):
        listeners.append(_unix_listener(settings, settings.unixsocket))
        stack.callback(_remove_socket_file, settings.unixsocket)
    if all(listener.purpose == METRICS for listener in listeners):
        raise FatalError("there is nothing to listen on; set port, bind or unixsocket")
    return listeners


def open_tenant_listeners(settings: Settings, option: str, value: str) -> list[Listener]:
    """For a tenant's `port` or `unixsocket`, with the server's `bind` and permissions."""
    if option == "unixsocket":
        return [_unix_listener(settings, value)]
    return _tcp_listeners(settings, int(value), "redis")


def close_listener(listener: Listener) -> None:
    """Free its address at once, though the proxy may still have a copy of the socket."""
    if listener.socket.family == socket.AF_UNIX:
        _remove_socket_file(listener.place)
    else:
        with contextlib.suppress(OSError):
            listener.socket.shutdown(socket.SHUT_RD)
    listener.socket.close()


def _tcp_listeners(settings: Settings, port: int, purpose: str) -> list[Listener]:
    listeners = []
    for address in settings.bind if port else []:
        host = address.removeprefix("-")
        host = _WILDCARDS.get(host, host)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            listening = socket.create_server(
                (host, port), family=family, backlog=settings.tcp_backlog
            )
        except OSError as error:
            is_optional = address.startswith("-") and error.errno == errno.EADDRNOTAVAIL
            if is_optional or error.errno in _NO_SUCH_FAMILY:
                continue
            raise _cannot_listen(place, error) from None
        except TypeError:  # This is how a host name that cannot be encoded fails.
            raise FatalError(f"cannot listen on {place!r}: it is not an address") from None
        listeners.append(Listener(listening, purpose, _SHOWN[purpose].format(place)))
    return listeners


def _unix_listener(settings: Settings, path: str) -> Listener:
    group = socket_group(settings, path)
    try:
        listening = socket.socket(socket.AF_UNIX)
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)  # It would wait for a server whose backlog is full.
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                _remove_socket_file(path)  # A server that was killed left it behind.
        listening.bind(path)
        if settings.unixsocketperm:
            os.chmod(path, settings.unixsocketperm)
        if group is not None:
            _give_to_group(path, group)
        listening.listen(settings.tcp_backlog)
    except OSError as error:
        raise _cannot_listen(path, error) from None
    return Listener(listening, "redis", path)


def socket_group(settings: Settings, path: str) -> grp.struct_group | None:
    if not path or not settings.unixsocketgroup:
        return None
    try:
        return grp.getgrnam(settings.unixsocketgroup)
    except KeyError:
        raise FatalError(
            f"unixsocketgroup: there is no group {settings.unixsocketgroup!r}"
        ) from None


def _give_to_group(path: str, group: grp.struct_group) -> None:
    try:
        os.chown(path, -1, group.gr_gid)
    except OSError as error:
        _remove_socket_file(path)
        raise FatalError(
            f"unixsocketgroup: cannot give {path} to {group.gr_name}: {error.strerror};"
            " the server's user must be a member"
        ) from None


def _remove_socket_file(path: str) -> None:
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK(os.stat(path).st_mode):
            os.unlink(path)


def _cannot_listen(place: str, error: OSError) -> FatalError:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    advice = "; stop what is using it, or choose another" if error.errno == errno.EADDRINUSE else ""
    return FatalError(f"cannot listen on {place}: {cause}{advice}")
