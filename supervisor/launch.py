"""From settings to a running service."""

import contextlib
import logging
import resource
from pathlib import Path

import setproctitle

from shardkv.config.placement import worker_count
from shardkv.config.settings import Settings
from shardkv.engine.registry import load_commands
from shardkv.net.tls_context import server_context
from shardkv.proxy.tls import MOST_HANDSHAKES
from shardkv.runtime.log_setup import start_logging
from shardkv.version import build, version
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.directory import OWN_NAMES, DataDirectory
from shardkv_supervisor.persistence.redis_files import redis_paths
from shardkv_supervisor.service import Service
from shardkv_supervisor.system.daemon import in_background, pid_file
from shardkv_supervisor.system.listening_sockets import (
    open_listeners,
    passed_listeners,
    with_ports_of,
)
from shardkv_supervisor.system.systemd import Notifier, take_passed_sockets

_log = logging.getLogger("shardkv")

_SPARE_DESCRIPTORS = 64


def serve(settings: Settings, without_effect: list[str]) -> None:
    notifier = Notifier()
    passed = passed_listeners(take_passed_sockets())
    settings = with_ports_of(passed, settings)
    # The title replaces the command line, which may hold a password.
    setproctitle.setproctitle(f"shardkv: supervisor, port {settings.port}")
    start_logging(settings, "supervisor")
    if settings.tls_port:
        server_context(settings)  # or else refuse the start
    load_commands()
    settings = settings.adjusted(workers=worker_count(settings))
    if settings.supervised == "systemd" and not notifier.is_heard:
        _log.warning("supervised is systemd, but NOTIFY_SOCKET is not set; use Type=notify")
    with contextlib.ExitStack() as stack:
        on_ready = None
        if settings.daemonize and not notifier.is_heard:  # systemd follows the process it started
            on_ready = stack.enter_context(in_background())
        directory = stack.enter_context(_directory_for(settings))
        listeners = open_listeners(settings, passed, stack)
        if settings.pidfile:
            stack.enter_context(pid_file(Path(settings.pidfile)))
        places = ", ".join(listener.place for listener in listeners)
        _log.info("shardkv %s (%s) listens on %s", version(), build(), places)
        if build() != "compiled":
            _log.warning("this build is slow; reinstall it with a C compiler and Python's headers")
        if without_effect:
            _log.info("these directives have no effect here: %s", ", ".join(without_effect))
        settings = _fit_open_file_limit(settings)
        try:
            Service(settings, directory, listeners, notifier).run(on_ready)
        except FatalError as error:
            if settings.logfile:
                _log.error("%s", error)  # a daemon has no other place to say it
            raise


def _directory_for(settings: Settings) -> contextlib.AbstractContextManager[DataDirectory]:
    path = Path(settings.dir)
    if {settings.dbfilename, settings.appendfilename, settings.appenddirname} & OWN_NAMES:
        names = ", ".join(sorted(OWN_NAMES))
        raise FatalError(f"dbfilename and the log's names may not be any of shardkv's: {names}")
    if settings.save or settings.appendonly:
        return DataDirectory.locked(path)
    return DataDirectory.optional(path, lambda: redis_paths(settings))


def _fit_open_file_limit(settings: Settings) -> Settings:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # This is refused if the hard limit is above fs.nr_open, and by some sandboxes.
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = max(most - _SPARE_DESCRIPTORS - 2 * settings.workers, 1)
    if settings.tls_port:
        room = max((room - MOST_HANDSHAKES) // 3, 1)  # a socket and a socket pair each
    if settings.maxclients <= room:
        return settings
    _log.warning("maxclients is lowered to %d, since the open-file limit is %d", room, most)
    return settings.adjusted(maxclients=room)
