"""redis-cli's connection options, for the tools that talk to a running server."""

import argparse
import os
import re
from typing import Any, NoReturn

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

_CONNECT_TIMEOUT = 5  # seconds


class DiscreetParser(argparse.ArgumentParser):
    """For a tool that takes URLs, which argparse would quote if they were misplaced."""

    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))


def without_secrets(message: str) -> str:
    """Drop the logins in URLs, and the arguments that a server quotes of an unknown command."""
    return re.sub(r"://.*@", "://", message.partition(", with args beginning with")[0])


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    """Add the options, and `--help`. The parser needs `add_help=False`, since `-h` is the host."""
    parser.add_argument("--help", action="help", help="show this help")
    add = parser.add_argument_group("connection").add_argument
    add("-h", dest="host", default="127.0.0.1", help="host (default: %(default)s)")
    add("-p", dest="port", type=_port, default=6379, help="port (default: %(default)s)")
    add("-s", dest="socket", help="Unix socket, instead of host and port")
    add("-u", dest="url", type=_url, help="redis://[user:password@]host[:port][/db], or rediss://")
    add("--user", help="ACL user")
    add("-a", "--pass", dest="password", help="password; REDISCLI_AUTH keeps it out of ps")
    add("--tls", action="store_true", help="use TLS")
    add(
        "--cacert",
        metavar="FILE",
        type=readable_file,
        help="authority that signed the server's certificate",
    )
    add("--cert", metavar="FILE", type=readable_file, help="certificate to show the server")
    add("--key", metavar="FILE", type=readable_file, help="private key of that certificate")


def connect(options: argparse.Namespace, **overrides: Any) -> redis.Redis:
    """A client that connects at its first command, raises RedisError if it cannot, and never
    retries.
    """
    settings: dict[str, Any] = {
        "username": options.user,
        "password": options.password or os.environ.get("REDISCLI_AUTH"),
        "socket_connect_timeout": _CONNECT_TIMEOUT,
        "socket_timeout": None,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    if options.url:
        settings |= options.url
    elif options.socket:
        settings |= {"connection_class": redis.UnixDomainSocketConnection, "path": options.socket}
    else:
        settings |= {"host": options.host, "port": options.port}
    if options.tls:
        settings.setdefault("connection_class", redis.SSLConnection)
    if settings.get("connection_class") is redis.SSLConnection:
        files = {"ca_certs": options.cacert, "certfile": options.cert, "keyfile": options.key}
        settings = {f"ssl_{name}": path for name, path in files.items()} | settings
    return redis.Redis.from_pool(redis.ConnectionPool(**settings | overrides))


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError("a port is a number from 1 to 65535")
    return int(text)


def readable_file(path: str) -> str:
    if not os.access(path, os.R_OK):
        raise argparse.ArgumentTypeError(f"cannot read {path}")
    return path


def _url(text: str) -> dict[str, Any]:
    try:
        return dict(parse_url(text))  # type: ignore[no-untyped-call]
    except ValueError as error:
        # argparse would otherwise print the URL, and with it the password.
        raise argparse.ArgumentTypeError(str(error)) from None
