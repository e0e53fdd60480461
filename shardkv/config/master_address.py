"""Where a master is: the `replicaof` directive, and the URL of a tenant's `replicaof` option."""

from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from shardkv.config.kinds import WRONG_COUNT, Integer, Kind, Word

_DEFAULT_PORT = 6379


class MasterAddress(NamedTuple):
    host: str
    port: int
    # Only a URL has these. The directive's are in masteruser, masterauth and tls-replication.
    user: str = ""
    password: str = ""
    tls: bool | None = None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def address_of_directive(value: str) -> MasterAddress | None:
    host, _, port = value.rpartition(" ")
    return MasterAddress(host, int(port)) if value else None


def address_of_url(url: str) -> MasterAddress:
    """Raises ValueError, whose text does not quote the URL."""
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORT
    except ValueError:
        raise ValueError(f"argument must be {MasterUrl.syntax}") from None
    if (
        parts.scheme not in ("redis", "rediss")
        or not parts.hostname
        or parts.query
        or parts.fragment
    ):
        raise ValueError(f"argument must be {MasterUrl.syntax}")
    if parts.path not in ("", "/", "/0"):
        raise ValueError("the URL cannot name a db, since every db is followed")
    user, password = (
        unquote(part or "", errors="surrogateescape") for part in (parts.username, parts.password)
    )
    if user and parts.password is None:
        user, password = "", user  # As redis-cli reads it.
    return MasterAddress(
        _checked_host(parts.hostname), port, user, password, parts.scheme == "rediss"
    )


def without_password(url: str) -> str:
    address = address_of_url(url)
    host = f"[{address.host}]" if ":" in address.host else address.host
    return f"{'rediss' if address.tls else 'redis'}://{host}:{address.port}"


def _checked_host(host: str) -> str:
    """It goes into INFO and the log."""
    if not host.isascii() or not host.isprintable() or " " in host or not 0 < len(host) < 256:
        raise ValueError("Invalid master host")
    return host


class HostAndPort(Kind[str]):
    syntax = "HOST PORT"

    def parse(self, words: list[str], current: str) -> str:
        if not words or " ".join(words).lower() == "no one":
            return ""
        if len(words) != 2:
            raise ValueError(WRONG_COUNT)
        try:
            port = Integer(0, 65535).read(words[1])
        except ValueError:
            raise ValueError("Invalid master port") from None
        return f"{_checked_host(words[0])} {port}"

    def lines(self, value: str) -> list[list[str]]:
        return [value.split()] if value else []

    def undo_lines(self, earlier: str, value: str) -> list[list[str]]:
        return [["no", "one"]] if earlier and not value else []


class MasterUrl(Word[str]):
    syntax = "redis[s]://[[USER]:PASSWORD@]HOST[:PORT]"

    def read(self, word: str) -> str:
        address_of_url(word)
        return word
