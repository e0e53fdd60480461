"""FUNCTION's subcommands and SCRIPT KILL, which all run in the supervisor."""

from collections.abc import Awaitable, Callable
from typing import Final

from shardkv.acl.ownership import Library, parse_library
from shardkv.commands.admin.server import ServerCall
from shardkv.engine.command import BUSY_OK, GROWS, NO_SCRIPT, OWN, SERVER, WRITE
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.procedures import BUSY_SCRIPT_INFO, KILL_SCRIPT, NOTE_REFUSAL
from shardkv.engine.registry import COMMANDS, Family
from shardkv.engine.scripts.libraries import Declaration, SharedLibrary, library_codes, library_size
from shardkv.engine.scripts.script_cache import CODE_OVERHEAD, SIZE
from shardkv.engine.scripts.script_run import AT_LUA_LIMIT, NO_MEMORY, NOT_BUSY, NOT_YOURS
from shardkv.engine.shared_state import FUNCTIONS, LOADED_SCRIPTS, scoped
from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.dump import dump_functions, restore_functions
from shardkv.protocol import glob
from shardkv.protocol.errors import TOO_MUCH_CODE, ReplyError, misused_subcommand
from shardkv.protocol.reply import Reply
from shardkv.scripting.source import FLAGS, library_name

command: Final = Family("scripting", "scripting", SERVER)

Dbs = frozenset[int] | None  # A user's dbs. None stands for `alldbs`.
Changes = dict[bytes, bytes | None]  # Each library as it is to be stored. None deletes it.

_NOT_OWNED: Final = b"NOPERM Library '%b' has another owner, so changing it needs alldbs"


def _topic(call: ServerCall) -> str:
    return scoped(FUNCTIONS, call.client.tenant)


def _codes(call: ServerCall) -> dict[bytes, bytes]:
    return library_codes(call.server.shared, call.client.tenant)


def _declared(call: ServerCall) -> dict[bytes, list[Declaration]]:
    """Each library's functions."""
    return {name: library[1] for name, library in call.server.shared.topic(_topic(call)).items()}


async def _change(
    call: ServerCall, changes: Changes, declared: dict[bytes, list[Declaration]]
) -> None:
    """Set or delete libraries: on disk first, and then on every worker in one step.

    `declared` has the functions of each library that is set.
    """
    merged = {name: code for name, code in (_codes(call) | changes).items() if code is not None}
    await call.server.store_functions(merged, call.tenant)
    entries: dict[bytes, SharedLibrary | None] = {
        name: None if code is None else (code, declared[name]) for name, code in changes.items()
    }
    call.server.share_libraries(call.tenant, entries)


async def _require_room(
    call: ServerCall, libraries: dict[bytes, bytes], declared: dict[bytes, list[Declaration]]
) -> None:
    """Refuse to give a tenant these libraries if its code would grow past its limit."""
    tenant, shared = call.tenant, call.server.shared
    if tenant is None:
        return
    size = sum(library_size(code, declared.get(name, [])) for name, code in libraries.items())
    if size <= sum(library_size(*each) for each in shared.topic(_topic(call)).values()):
        return
    scripts = shared.topic(scoped(LOADED_SCRIPTS, tenant.id)).values()
    if size + sum(each[SIZE] + CODE_OVERHEAD for each in scripts) > tenant.code_limit():
        await call.server.broadcast(NOTE_REFUSAL, tenant.id, b"code-size", "refusing a library")
        raise ReplyError(TOO_MUCH_CODE % tenant.code_limit())


async def _try(
    call: ServerCall,
    untried: dict[bytes, bytes],
    libraries: dict[bytes, bytes],
    known: dict[bytes, list[Declaration]],
) -> dict[bytes, list[Declaration]]:
    """`known` with the functions of the untried libraries. Raises unless `libraries` all fit."""
    tenant = call.tenant
    declared = {name: functions for name, functions in known.items() if name not in untried}
    await _require_room(call, libraries, declared)
    try:
        tried = await call.server.try_libraries([*untried.values()], tenant)
    except ReplyError as error:
        if tenant is not None and NO_MEMORY in error.text:
            error.text += AT_LUA_LIMIT % tenant.lua_limit()
            limit = b"lua-memory"
        elif tenant is not None and error.text == TOO_MUCH_CODE % tenant.code_limit():
            limit = b"code-size"
        else:
            raise
        await call.server.broadcast(NOTE_REFUSAL, tenant.id, limit, "refusing a library")
        raise
    declared.update(zip(untried, tried, strict=True))
    await _require_room(call, libraries, declared)
    return declared


@NOTE_REFUSAL.implement
def _note_refusal(context: ServerContext, tenant: int, limit: bytes, what: str) -> None:
    if context.number == PROXY_NUMBER:
        context.namespaces.of(tenant).note_refusal(limit, what)


def _dbs_of(call: ServerCall, parent: bytes = b"function") -> Dbs:
    """The dbs on which the client's user may run this command."""
    return call.user.dbs_for(COMMANDS[parent].subcommands[call.args[0].lower()].number, call.args)


def _listed(dbs: Dbs) -> list[int] | None:
    """The dbs as a list, since a message to a worker cannot hold a set."""
    return None if dbs is None else list(dbs)


def _stored(call: ServerCall) -> dict[bytes, Library]:
    return {name: parse_library(code) for name, code in _codes(call).items()}


def _given_up(libraries: dict[bytes, Library], dbs: Dbs) -> Changes:
    """The changes that delete the user's libraries. One with other owners stays for them."""
    changes: Changes = {}
    for name, library in libraries.items():
        if library.is_owned_by(dbs):
            others = [] if dbs is None else library.other_owners(dbs)
            changes[name] = Library(library.code, others).stored() if others else None
    return changes


async def _install(call: ServerCall, codes: list[bytes], policy: bytes, exists: bytes) -> None:
    """Add libraries, all or none. `exists` is the error for a name that is taken."""
    server, dbs = call.server, _dbs_of(call)
    async with server.functions_lock(call.client.tenant):
        stored, declared = _stored(call), _declared(call)
        incoming: dict[bytes, Library] = {}
        untried: dict[bytes, bytes] = {}
        for library in map(parse_library, codes):
            name = library_name(library.code)
            old = stored.get(name)
            if name in incoming or (policy == b"APPEND" and old and old.is_callable_by(dbs)):
                raise ReplyError(exists % name)
            incoming[name] = library if dbs is None else _claimed(name, library.code, old, dbs)
            if old is None or old.code != library.code or not declared[name]:
                untried[name] = library.code
        changes = _given_up(stored, dbs) if policy == b"FLUSH" else {}
        changes |= {name: library.stored() for name, library in incoming.items()}
        after = {name: code for name, code in (_codes(call) | changes).items() if code}
        declared = await _try(call, untried, after, declared)
        kept = [name for name in stored if name not in incoming and changes.get(name, True)]
        _refuse_taken_names([declared[name] for name in kept], [declared[n] for n in incoming])
        await _change(call, changes, declared)


async def prepare_libraries(
    call: ServerCall, codes: list[bytes], from_master: bool = False
) -> Callable[[], Awaitable[None]]:
    """Check these libraries, and return the function that makes them the only ones.

    The lock is not held in between, since the caller may need a worker that is waiting for it.
    What a master has accepted is not held to the limits on new code, as at a start.
    """
    incoming = {library_name(code): code for code in codes}
    if from_master:
        tried = await call.server.try_libraries([*incoming.values()], call.tenant, is_new=False)
        declared = dict(zip(incoming, tried, strict=True))
    else:
        declared = await _try(call, incoming, incoming, {})
    _refuse_taken_names([], [*declared.values()])

    async def install() -> None:
        async with call.server.functions_lock(call.client.tenant):
            changes: Changes = {**dict.fromkeys(_codes(call)), **incoming}
            await _change(call, changes, declared)

    return install


def _claimed(name: bytes, code: bytes, old: Library | None, dbs: frozenset[int]) -> Library:
    """The library and its owners after a user without `alldbs` loads `code` in place of `old`.

    Raises if the user may not replace `old`.
    """
    if not dbs:
        raise ReplyError(_NOT_OWNED % name)  # The user has just lost its rights.
    if old is None or (code != old.code and old.is_owned_only_by(dbs)):
        return Library(code, [dbs])
    if code != old.code:
        raise ReplyError(_NOT_OWNED % name)
    # Loading the same code changes nothing for the others, and many clients do it at each start.
    if old.owners and dbs not in old.owners:
        return Library(code, [*old.owners, dbs])
    return old


def _refuse_taken_names(kept: list[list[Declaration]], added: list[list[Declaration]]) -> None:
    """Raise if an added library has a function whose name another library uses."""
    taken = {name.lower() for functions in kept for name, _, _ in functions}
    for functions in added:
        for name, _, _ in functions:
            if name.lower() in taken:
                raise ReplyError(b"ERR Function %b already exists" % name)
            taken.add(name.lower())


def _optional_word(call: ServerCall, position: int, default: bytes) -> bytes:
    """The last argument in upper case, if there is one at that position."""
    if len(call.args) > position + 1:
        raise misused_subcommand(b"FUNCTION", call.args[0])
    return call.args[position].upper() if len(call.args) > position else default


@command(
    "FUNCTION|LOAD [REPLACE] function-code",
    "Adds a library of functions, and returns its name.",
    arity=-3,
    flags=NO_SCRIPT | WRITE | GROWS,
    in_tenant=OWN,
)
async def function_load(call: ServerCall) -> None:
    _, *options, code = call.args
    for option in options:
        if option.upper() != b"REPLACE":
            raise ReplyError(b"ERR Unknown option given: " + option)
    policy = b"REPLACE" if options else b"APPEND"
    await _install(call, [code], policy, b"ERR Library '%b' already exists")
    call.reply.bulk(library_name(code))


@command(
    "FUNCTION|DELETE library-name",
    "Deletes a library.",
    arity=3,
    flags=NO_SCRIPT | WRITE,
    in_tenant=OWN,
)
async def function_delete(call: ServerCall) -> None:
    async with call.server.functions_lock(call.client.tenant):
        name, dbs = call.args[1], _dbs_of(call)
        library = _stored(call).get(name)
        if library is None:
            raise ReplyError(b"ERR Library not found")
        if not library.is_owned_by(dbs):
            raise ReplyError(_NOT_OWNED % name)
        await _change(call, _given_up({name: library}, dbs), _declared(call))
    call.reply.ok()


@command(
    "FUNCTION|FLUSH [ASYNC | SYNC]",
    "Deletes every library.",
    arity=-2,
    flags=NO_SCRIPT | WRITE,
    in_tenant=OWN,
)
async def function_flush(call: ServerCall) -> None:
    if _optional_word(call, 1, b"SYNC") not in (b"SYNC", b"ASYNC"):
        raise ReplyError(b"ERR FUNCTION FLUSH only supports SYNC|ASYNC option")
    async with call.server.functions_lock(call.client.tenant):
        if (dbs := _dbs_of(call)) is None:
            await call.server.store_functions({}, call.tenant)
            call.server.share_libraries(call.tenant, None)
        else:
            await _change(call, _given_up(_stored(call), dbs), _declared(call))
    call.reply.ok()


@command(
    "FUNCTION|DUMP",
    "Returns every library, for FUNCTION RESTORE.",
    arity=2,
    flags=NO_SCRIPT,
    in_tenant=OWN,
)
async def function_dump(call: ServerCall) -> None:
    dbs = _dbs_of(call)
    owned = [library for library in _stored(call).values() if library.is_owned_by(dbs)]
    call.reply.bulk(dump_functions([each.stored() if dbs is None else each.code for each in owned]))


@command(
    "FUNCTION|RESTORE serialized-value [FLUSH | APPEND | REPLACE]",
    "Adds the libraries in a dump, all or none.",
    arity=-3,
    flags=NO_SCRIPT | WRITE | GROWS,
    in_tenant=OWN,
)
async def function_restore(call: ServerCall) -> None:
    policy = _optional_word(call, 2, b"APPEND")
    if policy not in (b"FLUSH", b"APPEND", b"REPLACE"):
        raise ReplyError(
            b"ERR Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE."
        )
    try:
        codes = restore_functions(call.args[1])
    except FormatError as error:
        raise ReplyError(f"ERR {error}".encode()) from None
    await _install(call, codes, policy, b"ERR Library %b already exists")
    call.reply.ok()


@command(
    "FUNCTION|LIST [LIBRARYNAME library-name-pattern] [WITHCODE]",
    "Describes the libraries and their functions.",
    arity=-2,
    flags=NO_SCRIPT,
    in_tenant=OWN,
)
async def function_list(call: ServerCall) -> None:
    with_code = False
    pattern: bytes | None = None
    options = iter(call.args[1:])
    for option in options:
        if option.upper() == b"WITHCODE" and not with_code:
            with_code = True
        elif option.upper() == b"LIBRARYNAME" and pattern is None:
            pattern = next(options, None)
            if pattern is None:
                raise ReplyError(b"ERR library name argument was not given")
        else:
            raise ReplyError(b"ERR Unknown argument " + option)
    dbs, reply = _dbs_of(call), call.reply
    stored, declared = _stored(call), _declared(call)
    is_shown = Library.is_owned_by if with_code else Library.is_callable_by
    names = [name for name in stored if pattern is None or glob.matches(pattern, name, True)]
    names = [name for name in names if is_shown(stored[name], dbs)]
    reply.array(len(names))
    for name in names:
        reply.map(4 if with_code else 3)
        reply.bulks([b"library_name", name, b"engine", b"LUA", b"functions"])
        reply.array(len(declared[name]))
        for function in declared[name]:
            _describe(function, reply)
        if with_code:
            reply.bulks([b"library_code", stored[name].code])


def _describe(function: Declaration, reply: Reply) -> None:
    function_name, description, flag_bits = function
    reply.map(3)
    reply.bulks([b"name", function_name, b"description"])
    reply.bulk_or_null(description)
    reply.bulk(b"flags")
    flags = [name for name, flag in FLAGS.items() if flag_bits & flag]
    reply.set(len(flags))
    for name in flags:
        reply.simple(name)


@command(
    "FUNCTION|STATS",
    "Describes the function that keeps a worker busy, and counts the libraries.",
    arity=2,
    flags=NO_SCRIPT | BUSY_OK,
    in_tenant=OWN,
)
async def function_stats(call: ServerCall) -> None:
    dbs = _dbs_of(call)
    running = None
    for busy in (
        await call.server.broadcast(BUSY_SCRIPT_INFO, call.client.tenant, _listed(dbs))
    ).values():
        if busy is not None and busy[0] == b"FUNCTION":
            running = dict(zip(("name", "command", "duration_ms"), busy[1:], strict=True))
    stored, declared = _stored(call), _declared(call)
    sizes = [len(declared[name]) for name in stored if stored[name].is_callable_by(dbs)]
    counts = {"libraries_count": len(sizes), "functions_count": sum(sizes)}
    call.reply.tree({"running_script": running, "engines": {"LUA": counts}})


async def _kill(call: ServerCall, kind: bytes) -> None:
    by_force = [option.upper() for option in call.args[1:]] == [b"FORCE"]
    if len(call.args) > 1 and not by_force:
        raise ReplyError(b"ERR %b KILL only supports the FORCE option" % kind)
    # A worker that is in a script answers only once the script has passed its time limit.
    patience = call.server.shared.settings.busy_reply_threshold / 1000 + 1
    dbs = _listed(_dbs_of(call, kind.lower()))
    request = (kind, by_force, call.client.tenant, dbs)
    refusals = (await call.server.broadcast(KILL_SCRIPT, *request, patience=patience)).values()
    if all(refusals):
        least_useful = {NOT_YOURS: 1, NOT_BUSY: 2}
        raise ReplyError(min(refusals, key=lambda why: least_useful.get(why, 0), default=NOT_BUSY))
    call.reply.ok()


@command(
    "FUNCTION|KILL [FORCE]",
    "Ends every busy function that has not written. FORCE ends the others too, and undoes them.",
    arity=-2,
    flags=NO_SCRIPT | BUSY_OK,
    in_tenant=OWN,
)
async def function_kill(call: ServerCall) -> None:
    await _kill(call, b"FUNCTION")


@command(
    "SCRIPT|KILL [FORCE]",
    "Ends every busy script that has not written. FORCE ends the others too, and undoes them.",
    arity=-2,
    flags=NO_SCRIPT | BUSY_OK,
    in_tenant=OWN,
)
async def script_kill(call: ServerCall) -> None:
    await _kill(call, b"SCRIPT")
