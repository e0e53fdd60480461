"""CLIENT TRACKING, and the subcommands that go with it."""

from itertools import pairwise
from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.access.confinement import find_client
from shardkv.engine.call import Call
from shardkv.engine.client import (
    BROADCAST,
    CACHING_GIVEN,
    NO_LOOP,
    OPT_IN,
    OPT_OUT,
    REDIRECTS,
    TRACKING,
    TRACKING_MODES,
)
from shardkv.engine.command import ANY_TIME, CONNECTION, NO_SCRIPT, OWN, PROXY
from shardkv.engine.events.trackers import Tracker
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import parse_int

command: Final = Family("connection", "connection", PROXY)

_FLAGS: Final = NO_SCRIPT | ANY_TIME
_MODES: Final = {b"bcast": BROADCAST, b"optin": OPT_IN, b"optout": OPT_OUT}
_CANNOT_SWITCH: Final = (
    b"ERR You can't switch %b before disabling tracking for this client, and then re-enabling it"
    b" with a different mode."
)
_OVERLAP: Final = (
    b"ERR Prefix '%b' overlaps with %b prefix '%b'. Prefixes for a single client must not overlap."
)


@final
class _Options:
    def __init__(self, call: Call) -> None:
        self.mode: i64 = 0
        self.no_loop = False
        self.redirect = 0
        self.prefixes: list[bytes] = []
        args = call.args
        at = 2
        while at < len(args):
            option = args[at].lower()
            at += 1
            if option in _MODES:
                self.mode |= _MODES[option]
            elif option == b"noloop":
                self.no_loop = True
            elif option == b"prefix" and at < len(args):
                self.prefixes.append(args[at])
                at += 1
            elif option == b"redirect" and at < len(args):
                if self.redirect:
                    raise ReplyError(b"ERR A client can only redirect to a single other client")
                self.redirect = parse_int(args[at])
                if find_client(call.context, call.namespace, self.redirect) is None:
                    raise ReplyError(b"ERR The client ID you want redirect to does not exist")
                at += 1
            else:
                raise ReplyError(SYNTAX)


@command(
    "CLIENT|TRACKING <ON | OFF> [REDIRECT client-id] [PREFIX prefix [PREFIX prefix ...]] [BCAST]"
    " [OPTIN] [OPTOUT] [NOLOOP]",
    "Has the server say when keys that the client may have cached change.",
    arity=-3,
    flags=_FLAGS,
    in_tenant=OWN,
)
def tracking(call: Call) -> None:
    options = _Options(call)
    switch = call.args[1].lower()
    if switch == b"on":
        _start(call, options)
    elif switch == b"off":
        call.namespace.listeners.remove_tracker(call.client.id)
        call.client.mode &= ~TRACKING_MODES
    else:
        raise ReplyError(SYNTAX)
    call.reply.ok()


def _start(call: Call, options: _Options) -> None:
    client = call.client
    listeners = call.namespace.listeners
    _check_modes(client.mode, options)
    _check_overlaps(listeners.prefixes.names_of(client.id), options.prefixes)
    broadcast = options.mode & BROADCAST != 0
    listeners.add_tracker(client.id, Tracker(options.redirect, broadcast, options.no_loop))
    if broadcast:
        for prefix in options.prefixes or [b""]:
            listeners.prefixes.add(client.id, prefix)
    client.mode = client.mode & ~(OPT_IN | OPT_OUT | NO_LOOP | REDIRECTS) | TRACKING | options.mode
    # A worker that has the client's socket has no Tracker, and goes by these.
    if options.no_loop:
        client.mode |= NO_LOOP
    if options.redirect:
        client.mode |= REDIRECTS


def _check_modes(current: i64, options: _Options) -> None:
    wanted = options.mode
    both: i64 = OPT_IN | OPT_OUT
    if options.prefixes and not wanted & BROADCAST:
        raise ReplyError(b"ERR PREFIX option requires BCAST mode to be enabled")
    if current & TRACKING and (current ^ wanted) & BROADCAST:
        raise ReplyError(_CANNOT_SWITCH % b"BCAST mode on/off")
    if wanted & BROADCAST and wanted & both:
        raise ReplyError(b"ERR OPTIN and OPTOUT are not compatible with BCAST")
    if wanted & both == both:
        raise ReplyError(b"ERR You can't specify both OPTIN mode and OPTOUT mode")
    if (wanted | current) & both == both:
        raise ReplyError(_CANNOT_SWITCH % b"OPTIN/OPTOUT mode")


def _check_overlaps(existing: list[bytes], given: list[bytes]) -> None:
    """Refuse prefixes that overlap. Once they are sorted, only neighbours need comparing."""
    names = existing + given
    for (first, first_at), (second, second_at) in pairwise(
        sorted([(name, at) for at, name in enumerate(names)])
    ):
        earlier, later = min(first_at, second_at), max(first_at, second_at)
        if second.startswith(first) and later >= len(existing):
            if earlier < len(existing):
                raise ReplyError(_OVERLAP % (names[later], b"an existing", names[earlier]))
            raise ReplyError(_OVERLAP % (names[earlier], b"another provided", names[later]))


@command(
    "CLIENT|CACHING <YES | NO>",
    "Says whether the next command's keys are tracked, under OPTIN or OPTOUT.",
    arity=3,
    flags=_FLAGS,
    scope=CONNECTION,
    in_tenant=OWN,
)
def caching(call: Call) -> None:
    client = call.client
    if not client.mode & TRACKING:
        raise ReplyError(
            b"ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN"
            b" or OPTOUT mode enabled"
        )
    answer = call.args[1].upper()
    if answer not in (b"YES", b"NO"):
        raise ReplyError(SYNTAX)
    needed = b"optin" if answer == b"YES" else b"optout"
    if not client.mode & _MODES[needed]:
        raise ReplyError(
            b"ERR CLIENT CACHING %b is only valid when tracking is enabled in %b mode."
            % (answer, needed.upper())
        )
    client.mode |= CACHING_GIVEN
    call.reply.ok()


@command(
    "CLIENT|GETREDIR",
    "Returns the client that gets the invalidations.",
    arity=2,
    flags=_FLAGS,
    in_tenant=OWN,
)
def getredir(call: Call) -> None:
    call.reply.integer(call.namespace.listeners.redirect_of(call.client.id))


@command(
    "CLIENT|TRACKINGINFO", "Describes the client's tracking.", arity=2, flags=_FLAGS, in_tenant=OWN
)
def tracking_info(call: Call) -> None:
    client = call.client
    listeners = call.namespace.listeners
    tracker = listeners.trackers.get(client.id)
    flags = [b"off" if tracker is None else b"on"]
    flags += [name for name, mode in _MODES.items() if client.mode & mode]
    if client.mode & CACHING_GIVEN:
        flags.append(b"caching-yes" if client.mode & OPT_IN else b"caching-no")
    if tracker is not None and tracker.no_loop:
        flags.append(b"noloop")
    if tracker is not None and tracker.redirect_is_broken:
        flags.append(b"broken_redirect")
    reply = call.reply
    reply.map(3)
    reply.bulk(b"flags")
    reply.set(len(flags))
    reply.bulks(flags)
    reply.bulk(b"redirect")
    reply.integer(call.namespace.listeners.redirect_of(call.client.id))
    reply.bulk(b"prefixes")
    reply.bulk_array(sorted(listeners.prefixes.names_of(client.id)))
