"""Finding out which functions a library registers, without running it in the supervisor.

A library's top level is a user's code. It can call string methods, and nothing in Lua interrupts
a slow pattern match. So it runs in a short-lived child, which the kernel kills once the library
has used up its CPU time. Only what it registered comes back.
"""

import logging
import signal
import socket
from functools import partial
from typing import TypeVar

import setproctitle
import trio

from shardkv.config.tenant import Tenant
from shardkv.engine.scripts.libraries import (
    RELOAD_TIME_LIMIT,
    Declaration,
    SharedLibrary,
    library_size,
)
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer
from shardkv.protocol.errors import TOO_MUCH_CODE, ReplyError
from shardkv.scripting.sandbox import LOAD_TIMED_OUT, MEMORY_LIMIT, Sandbox
from shardkv_supervisor.children.forking import Fork

_log = logging.getLogger("shardkv")

# Redis does not limit the time to compile, so this limit is far above what any library needs.
_COMPILE_SECONDS = 10.0
_COMPILE_SECONDS_PER_BYTE = 1e-5

_CANNOT_START = b"ERR Cannot start a process to load the library: "
_DIED = b"ERR The library's loading process died"

Name = TypeVar("Name")
Verdict = list[Declaration] | bytes  # A library's functions, or the error that refuses it.


class NoVerdictError(ReplyError):
    """The child failed, which says nothing about the library."""


async def try_libraries(
    codes: list[bytes], time_limit: float, tenant: Tenant | None
) -> list[list[Declaration]]:
    """Each library's functions. Raises ReplyError for the first one that does not load."""
    declared = []
    for verdict in await _judge_until_refusal(codes, time_limit, tenant):
        if isinstance(verdict, bytes):
            has_failed = verdict.startswith((_CANNOT_START, _DIED))
            raise NoVerdictError(verdict) if has_failed else ReplyError(verdict)
        declared.append(verdict)
    return declared


async def describe_stored(codes: dict[Name, bytes]) -> dict[Name, SharedLibrary]:
    """The libraries found at a start. One that does not load is kept, with no functions."""
    verdicts: list[Verdict] = []
    while untried := list(codes.values())[len(verdicts) :]:
        verdicts += await _judge_until_refusal(untried, RELOAD_TIME_LIMIT, None)
    libraries: dict[Name, SharedLibrary] = {}
    for (name, code), verdict in zip(codes.items(), verdicts, strict=True):
        if isinstance(verdict, bytes):
            _log.error("function library %r does not load: %r", name, verdict)
        libraries[name] = (code, [] if isinstance(verdict, bytes) else verdict)
    return libraries


async def _judge_until_refusal(
    codes: list[bytes], time_limit: float, tenant: Tenant | None
) -> list[Verdict]:
    if not codes:
        return []
    try:
        child, link = _start_child(codes, time_limit, tenant)
    except OSError as error:
        return [_CANNOT_START + str(error.strerror).encode()]
    verdicts: list[Verdict] = []
    try:
        while not link.closed:
            await trio.lowlevel.wait_readable(link.fd)
            verdicts += [answer.value for answer in link.receive()]
    finally:
        link.close()
        child.kill()
        with trio.CancelScope(shield=True):
            await child.wait()
    if len(verdicts) < len(codes) and not (verdicts and isinstance(verdicts[-1], bytes)):
        timed_out = child.returncode == -signal.SIGPROF
        verdicts.append(LOAD_TIMED_OUT if timed_out else _DIED)
    return verdicts


def _start_child(codes: list[bytes], time_limit: float, tenant: Tenant | None) -> tuple[Fork, Link]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        child = Fork(partial(_judge, theirs.fileno(), codes, time_limit, tenant), [theirs.fileno()])
        return child, Link(ours.detach())


async def _judge(fd: int, codes: list[bytes], time_limit: float, tenant: Tenant | None) -> None:
    """The child's work. The timer counts CPU time, and its signal ends the process."""
    setproctitle.setproctitle("shardkv: library trial")
    supervisor = Link(fd)
    sandbox = Sandbox(True, MEMORY_LIMIT if tenant is None else 2 * tenant.lua_limit())
    for code in codes:
        try:
            to_compile = _COMPILE_SECONDS + len(code) * _COMPILE_SECONDS_PER_BYTE
            signal.setitimer(signal.ITIMER_PROF, to_compile)
            program = sandbox.compile_library(code)
            signal.setitimer(signal.ITIMER_PROF, time_limit)
            functions = sandbox.load_library(program, RELOAD_TIME_LIMIT)
        except ReplyError as error:
            _report(supervisor, error.text)
            return
        declared = [(each.name, each.description, each.flags) for each in functions]
        if tenant is not None and library_size(code, declared) > tenant.code_limit():
            _report(supervisor, TOO_MUCH_CODE % tenant.code_limit())
            return
        _report(supervisor, declared)
        for function in functions:
            sandbox.forget(function.program)


def _report(supervisor: Link, verdict: Verdict) -> None:
    signal.setitimer(signal.ITIMER_PROF, 0)
    supervisor.send(Answer(0, verdict))
    supervisor.flush()
    while supervisor.has_unsent():
        supervisor.wait()
        supervisor.flush()
