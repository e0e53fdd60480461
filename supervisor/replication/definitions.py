"""Tenants and function libraries in the stream: feeding them, and applying a master's."""

import logging
from collections.abc import Awaitable, Callable

from shardkv.commands.admin.server import Server, ServerCall
from shardkv.commands.scripts.functions import prepare_libraries
from shardkv.config.errors import ConfigError
from shardkv.config.tenant import HOST, Tenant
from shardkv.config.tenant_options import Options
from shardkv.config.text import to_text
from shardkv.engine.client import Client
from shardkv.engine.roles import WHOLE_SERVER, feeds_of, role_of
from shardkv.engine.scripts.libraries import library_codes
from shardkv.engine.shared_state import TENANTS
from shardkv.formats.errors import FormatError, quote
from shardkv.formats.rdb.dump import dump_functions
from shardkv.formats.reserved_channels import (
    FUNCTION_CHANNEL,
    TENANT_CHANNEL,
    pack_fields,
    unpack_fields,
    unpack_words,
)
from shardkv.ipc.messages import Writes
from shardkv.persistence.replay import change_libraries
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import Reply, encode_command
from shardkv_supervisor.children.library_trial import NoVerdictError
from shardkv_supervisor.persistence.tenant_records import TenantRecord, checked_record
from shardkv_supervisor.replication.process import ReplicatorProcess
from shardkv_supervisor.tenants import Tenants

_log = logging.getLogger("shardkv")

_ADDRESSES = ("port", "unixsocket")


class RefusalError(Exception):
    """The master has sent what can never be applied here. The text follows "its stream"."""


class Definitions:
    """What applies something raises RefusalError, or ReplyError if it may be tried again."""

    def __init__(self, server: Server, tenants: Tenants, process: ReplicatorProcess) -> None:
        self._server = server
        self._tenants = tenants
        self._process = process
        server.shared.listen(TENANTS, self._feed_tenant)

    # On a master

    def feed_libraries(self, tenant: Tenant | None) -> None:
        """Send all the libraries after any change, so a replica needs no ACL to repeat it."""
        name = WHOLE_SERVER if tenant is None else tenant.name.encode()
        for scope, feed in feeds_of(self._server.shared, name).items():
            codes = library_codes(self._server.shared, HOST if tenant is None else tenant.id)
            args = (
                [b"RESTORE", dump_functions([*codes.values()]), b"FLUSH"] if codes else [b"FLUSH"]
            )
            wrapped = [b"PUBLISH", FUNCTION_CHANNEL, pack_fields([name, *args])]
            words = [b"FUNCTION", *args] if scope == name else wrapped
            self._process.feed(Writes(0, feed, encode_command(*words)))

    def _feed_tenant(self, name: bytes | None) -> None:
        assert name is not None
        if feed := role_of(self._server.shared, WHOLE_SERVER).feed:
            tenant = self._tenants.named(name.decode())
            fields = [name] if tenant is None else [name, tenant.dbs, tenant.options]
            message = encode_command(b"PUBLISH", TENANT_CHANNEL, pack_fields(fields))
            self._process.feed(Writes(0, feed, message))

    # On a replica

    async def apply(self, scope: bytes, words: list[bytes]) -> None:
        """It may be applied a second time, after a crash."""
        try:
            if words[0] == b"FUNCTION":
                await self._change_libraries(scope, words[1:])
            elif words[1] == FUNCTION_CHANNEL:
                name, *args = unpack_words(words[2])
                await self._change_libraries(name, args)
            else:
                name, *definition = unpack_fields(words[2])
                if definition:
                    dbs, options, *_ = *definition, None
                    await self.mirror(checked_record(to_text(name), dbs, 0, options))
                elif self._tenants.named(to_text(name)) is not None:
                    await self._tenants.delete(to_text(name), force=True)
        except FormatError as error:
            raise RefusalError(f"has a change that is refused: {error}") from None

    def can_mirror(self, record: TenantRecord) -> bool:
        return self._tenants.are_vacant(record.dbs)

    def is_mirrored(self, record: TenantRecord) -> bool:
        """Whether the tenant is the master's already, apart from what each server chooses."""

        def common(options: Options) -> Options:
            own = ("worker", *_ADDRESSES)
            return {name: text for name, text in options.items() if text and name not in own}

        old = self._tenants.named(record.name)
        if old is None:
            return False
        return old.dbs == record.dbs and common(old.options) == common(record.options)

    async def mirror(self, record: TenantRecord) -> None:
        """A tenant keeps any address that this server's file gives it."""
        name = record.name
        old, stated = self._tenants.named(name), self._server.shared.settings.tenant.get(name, {})
        options = record.options | {each: stated[each] for each in _ADDRESSES if each in stated}
        try:
            try:
                await self._tenants.mirror(name, record.dbs, options)
            except ConfigError as error:
                if not any(map(options.get, _ADDRESSES)):
                    raise
                kept = {each: old.text(each) if old else "" for each in _ADDRESSES}
                await self._tenants.mirror(name, record.dbs, options | kept)
                _log.warning("%s. It does not get its master's address here", error)
        except ConfigError as error:
            raise RefusalError(f"has a tenant that is refused: {error}") from None

    async def prepare(
        self, scope: bytes, codes: list[bytes]
    ) -> Callable[[], Awaitable[None]] | None:
        """Check the libraries, and return what installs them. None if they are there already."""
        client = Client()
        client.tenant = self._id_of(scope)
        if sorted(codes) == sorted(library_codes(self._server.shared, client.tenant).values()):
            return None
        try:
            call = ServerCall(self._server, client, [], Reply(), False)
            return await prepare_libraries(call, codes, from_master=True)
        except NoVerdictError:
            raise
        except ReplyError as error:
            raise RefusalError(
                f"has a function library that is refused: {quote(error.text, 200)}"
            ) from None

    async def _change_libraries(self, scope: bytes, args: list[bytes]) -> None:
        if scope and self._tenants.named(to_text(scope)) is None:
            return  # The master was deleting it.
        libraries = library_codes(self._server.shared, self._id_of(scope))
        if len(args) == 2 and args[0].upper() == b"DELETE" and args[1] not in libraries:
            return
        change_libraries(libraries, args)
        if (install := await self.prepare(scope, [*libraries.values()])) is not None:
            await install()

    def _id_of(self, scope: bytes) -> int:
        tenant = self._tenants.named(to_text(scope))
        if scope and tenant is None:
            raise ReplyError(b"ERR The tenant has been deleted")
        return HOST if tenant is None else tenant.id
