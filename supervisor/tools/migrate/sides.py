"""The two sides of a migration: the source, and the server or tenant that follows it."""

import contextlib
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

import redis

from shardkv.config.master_address import MasterAddress
from shardkv.config.text import to_bytes, to_text
from shardkv_supervisor.tools.activity import parse_info
from shardkv_supervisor.tools.selection import list_tenants, map_of
from shardkv_supervisor.tools.server_client import without_secrets

Fields = dict[str, str]

MIN_REPLICAS = "min-replicas-to-write"
# No server has so many replicas, so with this value it refuses every write.
FENCE = "1000000"
_PAUSE_PATIENCE = 1.0  # seconds


class MigrationError(Exception):
    """Its text is for the operator."""


class RefusedError(MigrationError):
    """A server has answered with an error, so the command had no effect."""


class Side:
    """Every method raises MigrationError."""

    def __init__(self, client: redis.Redis, name: str) -> None:
        self.name = name
        self.client = client
        client.response_callbacks.clear()

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError, ValueError) as error:
            kind = RefusedError if isinstance(error, redis.ResponseError) else MigrationError
            raise kind(f"{self.name}: {without_secrets(str(error))}") from None

    def run(self, *words: str | bytes | int) -> Any:
        client: Any = self.client
        with self.talking():
            return client.execute_command(
                *(to_bytes(w) if isinstance(w, str) else w for w in words)
            )

    def info(self, *sections: str) -> Fields:
        parsed = parse_info(to_text(self.run("INFO", *sections)))
        return {name: value for section in parsed.values() for name, value in section.items()}

    def setting(self, name: str) -> str | None:
        """None if it does not tell. Hosted servers often have no CONFIG."""
        with contextlib.suppress(RefusedError):
            if (value := map_of(self.run("CONFIG", "GET", name)).get(name.encode())) is not None:
                return to_text(value)
        return None

    def configure(self, settings: Fields) -> None:
        for name, value in settings.items():
            self.run("CONFIG", "SET", name, value)


def keys_by_db(info: Fields) -> dict[int, int]:
    return {
        int(name[2:]): int(found[1])
        for name, line in info.items()
        if re.fullmatch(r"db\d+", name) and (found := re.match(r"keys=(\d+)", line))
    }


class Source(Side):
    def __init__(self, client: redis.Redis, address: MasterAddress) -> None:
        super().__init__(client, f"the source {address}")
        self.address = address

    def url(self) -> str:
        """It has the password."""
        host, port, user, password, tls = self.address
        login = ":".join(quote(to_bytes(part), safe="") for part in (user, password))
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return f"{'rediss' if tls else 'redis'}://{f'{login}@' if password else ''}{place}"

    def is_paused(self) -> bool:
        """INFO does not tell. PFCOUNT waits in a pause, and changes nothing if it has no key."""
        pool: Any = self.client.connection_pool
        with self.talking():
            probe = pool.get_connection()
            try:
                probe.send_command("PFCOUNT", secrets.token_hex())
                if probe.can_read(_PAUSE_PATIENCE):
                    return False
                with contextlib.suppress(RefusedError):
                    self.run("DBSIZE")  # A source that is only slow keeps this waiting too.
                return not probe.can_read(_PAUSE_PATIENCE)
            finally:
                probe.disconnect()
                pool.release(probe)

    def touch(self, dbs: Iterable[int]) -> None:
        """Returns once the commands that were running in these dbs have ended."""
        pipeline: Any = self.client.pipeline(transaction=False)
        for db in (*dbs, 0):
            pipeline.execute_command("SELECT", db).execute_command("DBSIZE")
        with self.talking():
            replies = pipeline.execute(raise_on_error=False)
            for size in replies[1::2]:
                if isinstance(size, Exception):
                    raise size


class Target(Side):
    """The whole server, as opposed to `TenantTarget`."""

    tenant: str | None = None

    def __init__(self, client: redis.Redis) -> None:
        super().__init__(client, "the target")
        self._own_login = {"masteruser": "", "masterauth": "", "tls-replication": "no"}

    def exists(self) -> bool:
        return True

    def own_info(self, *sections: str) -> Fields:
        return self.info(*sections)

    def databases(self) -> int:
        return int(self.setting("databases") or 0)

    def own_setting(self, name: str) -> str | None:
        return self.setting(name)

    def master(self) -> tuple[str, int] | None:
        link = self.own_info("replication")
        return (link["master_host"], int(link["master_port"])) if link["role"] == "slave" else None

    def follow(self, source: Source) -> None:
        host, port, user, password, tls = source.address
        if self.master() is None:
            self._own_login = {name: self.setting(name) or "" for name in self._own_login}
        login = {"masteruser": user, "masterauth": password}
        is_other_user = self.setting("masteruser") != user
        self.configure({"tls-replication": "yes" if tls else "no", **login})
        self.run("REPLICAOF", host, port)
        if is_other_user:  # A link that is up may be to another tenant at the same address.
            self.run("CLIENT", "KILL", "TYPE", "master")

    def promote(self) -> None:
        self.run("REPLICAOF", "NO", "ONE")

    def forget_source(self) -> None:
        self.configure(self._own_login)

    def lift_fence(self) -> None:
        """It has one if it was the source of an earlier migration."""
        if self.own_setting(MIN_REPLICAS) == FENCE:
            self.configure({MIN_REPLICAS: "0"})

    def promotion_command(self) -> str:
        return "REPLICAOF NO ONE"


class TenantTarget(Target):
    tenant: str

    def __init__(self, client: redis.Redis, tenant: str) -> None:
        super().__init__(client)
        self.name, self.tenant = f"tenant {tenant}", tenant

    def exists(self) -> bool:
        return bool(self._definition())

    def own_info(self, *sections: str) -> Fields:
        return self.info(*sections, f"tenant={self.tenant}")

    def databases(self) -> int:
        return len(self._definition()["server-dbs"])

    def own_setting(self, name: str) -> str | None:
        inherited = self.setting(name) if name == "maxmemory-policy" else ""
        return self._definition().get(name) or inherited

    def follow(self, source: Source) -> None:
        self.configure({"replicaof": source.url()})

    def promote(self) -> None:
        self.configure({"replicaof": ""})

    def forget_source(self) -> None:
        """The login was in the URL."""

    def configure(self, settings: Fields) -> None:
        self.run("TENANT", "SET", self.tenant, *map("=".join, settings.items()))

    def promotion_command(self) -> str:
        return f"TENANT SET {self.tenant} replicaof="

    def _definition(self) -> dict[str, Any]:
        with self.talking():
            return list_tenants(self.client).get(self.tenant, {})
