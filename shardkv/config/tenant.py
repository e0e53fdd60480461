"""A tenant: its name, its dbs and its options, and the limits that follow from those."""

from dataclasses import dataclass
from typing import Any

from shardkv.config.settings import MB, Settings
from shardkv.config.tenant_options import OWN, PASSWORD_HASH, Options

HOST = 0  # In place of a tenant's id.

_MOST_CODE = 64 * MB
_LEAST_FOR_BUFFERS = 128 * MB
_LEAST_FOR_LUA = 64 * MB
_MOST_FOR_LUA = 1024 * MB


@dataclass(frozen=True, repr=False)
class Tenant:
    id: int  # No other tenant has had it since the server started.
    name: str
    dbs: list[int]  # The server-wide numbers of its db 0, its db 1, and so on.
    workers: list[int]  # The worker of each. They differ only for dbs that it has just taken over.
    options: Options  # Those that differ from their defaults.

    def fields(self) -> list[Any]:
        """As shared state has it. `Tenant(*fields)` is the reverse."""
        return [self.id, self.name, self.dbs, self.workers, self.options]

    def text(self, option: str) -> str:
        return self.options.get(option, "")

    def number(self, option: str, default: int = 0) -> int:
        return int(self.options.get(option, default))

    @property
    def has_own_worker(self) -> bool:
        return self.text("worker") == OWN

    def compresses(self, settings: Settings) -> bool:
        option = self.text("compression")
        return option == "yes" if option else settings.compression

    def login_rules(self) -> list[bytes]:
        """The ACL rules of the user that has the tenant's name."""
        digest = self.text(PASSWORD_HASH).encode()
        password = b"#" + digest if digest else b"nopass"
        return [b"on", password, b"~*", b"&*", b"+@all", b"tenant=" + self.name.encode()]

    def code_limit(self) -> int:
        """For the text of its scripts and libraries together."""
        return min(self.number("maxmemory") // 2 or _MOST_CODE, _MOST_CODE)

    def lua_limit(self) -> int:
        """For the live data in one Lua state."""
        return min(max(self.number("maxmemory") or _MOST_FOR_LUA, _LEAST_FOR_LUA), _MOST_FOR_LUA)

    def buffer_limit(self, settings: Settings) -> int:
        """For what its clients hold in one process: input, replies, queues and subscriptions."""
        return max(
            self.number("maxmemory") or settings.client_query_buffer_limit, _LEAST_FOR_BUFFERS
        )
