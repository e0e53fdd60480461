"""The TLS context that the tls-* directives describe."""

import logging
import math
import os
import ssl
import time
from typing import Any

from shardkv.config.errors import ConfigError
from shardkv.config.settings import Settings

_log = logging.getLogger("shardkv")

_RETRY_PERIOD = 1.0  # seconds
_VERSIONS = {
    "tlsv1": ssl.TLSVersion.TLSv1,
    "tlsv1.1": ssl.TLSVersion.TLSv1_1,
    "tlsv1.2": ssl.TLSVersion.TLSv1_2,
    "tlsv1.3": ssl.TLSVersion.TLSv1_3,
}
_CLIENT_CHECKS = {"no": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "yes": ssl.CERT_REQUIRED}


def tls_directives(settings: Settings) -> list[Any]:
    return [value for name, value in vars(settings).items() if name.startswith("tls_")]


def server_context(settings: Settings) -> ssl.SSLContext:
    """Raises ConfigError, naming the directive that is at fault."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    _load_identity(
        context, settings.tls_cert_file, settings.tls_key_file, settings.tls_key_file_pass
    )
    if not _load_authorities(context, settings) and settings.tls_auth_clients != "no":
        raise ConfigError(
            "tls-auth-clients needs tls-ca-cert-file or tls-ca-cert-dir; set one, or set it to no"
        )
    context.verify_mode = _CLIENT_CHECKS[settings.tls_auth_clients]
    _restrict(context, settings)
    return context


def client_context(settings: Settings, checks_name: bool) -> ssl.SSLContext:
    """For the link to a master. Raises ConfigError.

    As in Redis, the `replicaof` directive trusts any certificate of tls-ca-cert-file's authorities.
    A URL is checked as a client would: by its name, and the system's authorities count too.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = checks_name
    if checks_name:
        context.load_default_certs()
    if settings.tls_client_cert_file:
        own = (settings.tls_client_cert_file, settings.tls_client_key_file)
        _load_identity(context, *own, settings.tls_client_key_file_pass, "tls-client")
    elif settings.tls_cert_file:
        _load_identity(
            context, settings.tls_cert_file, settings.tls_key_file, settings.tls_key_file_pass
        )
    if not _load_authorities(context, settings) and not checks_name:
        raise ConfigError("tls-replication needs tls-ca-cert-file or tls-ca-cert-dir")
    _restrict(context, settings)
    return context


def _restrict(context: ssl.SSLContext, settings: Settings) -> None:
    named = settings.tls_protocols.lower().split() or ["tlsv1.2", "tlsv1.3"]
    versions = {_VERSIONS[name] for name in named}
    if max(versions) - min(versions) >= len(versions):
        raise ConfigError("tls-protocols: the versions must be consecutive")
    context.minimum_version, context.maximum_version = min(versions), max(versions)
    try:
        if settings.tls_ciphers:
            context.set_ciphers(settings.tls_ciphers)
    except (ssl.SSLError, ValueError):
        raise ConfigError("tls-ciphers: OpenSSL has no cipher that the list selects") from None


class CurrentContext:
    """Follows CONFIG SET, and files that are replaced, as when a certificate is renewed."""

    def __init__(self) -> None:
        self._context: ssl.SSLContext | None = None
        self._made_from: list[Any] = []
        self._retry_at = math.inf

    def get(self, settings: Settings) -> ssl.SSLContext | None:
        files = (settings.tls_cert_file, settings.tls_key_file, settings.tls_ca_cert_file)
        sources = [*tls_directives(settings), *map(_edition, files)]
        if sources != self._made_from or time.monotonic() >= self._retry_at:
            is_news, self._made_from = sources != self._made_from, sources
            try:
                self._context = server_context(settings)
                self._retry_at = math.inf
            except ConfigError as error:
                # The files may be sound, and the process only short of descriptors.
                self._retry_at = time.monotonic() + _RETRY_PERIOD
                if is_news:
                    outcome = "The old certificates stand" if self._context else "TLS is refused"
                    _log.error("%s. %s until that is put right.", error, outcome)
        return self._context


def _edition(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _load_identity(
    context: ssl.SSLContext, certificate: str, key: str, passphrase: str, prefix: str = "tls"
) -> None:
    _require_readable(f"{prefix}-cert-file", certificate)
    _require_readable(f"{prefix}-key-file", key)
    try:
        # Given no passphrase at all, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(certificate, key, os.fsencode(passphrase))
    except (OSError, ValueError) as error:
        if getattr(error, "reason", None) in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(
                f"{prefix}-key-file {key}: it is not the key of {certificate}"
            ) from None
        _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), f"{prefix}-cert-file", certificate)
        if getattr(error, "reason", None) in ("EE_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
            raise ConfigError(
                f"{prefix}-cert-file {certificate}: OpenSSL finds it too weak"
            ) from None
        raise ConfigError(
            f"{prefix}-key-file {key}: it holds no PEM private key,"
            f" or {prefix}-key-file-pass is wrong"
        ) from None


def _load_authorities(context: ssl.SSLContext, settings: Settings) -> bool:
    """False if none is given."""
    file, folder = settings.tls_ca_cert_file, settings.tls_ca_cert_dir
    if file:
        _require_readable("tls-ca-cert-file", file)
        _trust(context, "tls-ca-cert-file", file)
    if folder:
        if not os.path.isdir(folder):
            raise ConfigError(f"tls-ca-cert-dir {folder}: there is no such directory")
        context.load_verify_locations(capath=folder)
    return bool(file or folder)


def _trust(context: ssl.SSLContext, directive: str, path: str) -> None:
    try:
        context.load_verify_locations(path)
    except OSError:
        raise ConfigError(f"{directive} {path}: it holds no PEM certificate") from None


def _require_readable(directive: str, path: str) -> None:
    if not path:
        raise ConfigError(f"tls-port needs {directive}")
    try:
        open(path, "rb").close()
    except OSError as error:
        raise ConfigError(f"{directive} {path}: {error.strerror}") from None
