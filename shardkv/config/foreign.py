"""Directives of Redis and Valkey that shardkv has no use for, and those it must refuse."""

from collections.abc import Iterator
from typing import Any

from shardkv.config.compound_kinds import AnyWords
from shardkv.config.directive import Directive, Mutability
from shardkv.config.kinds import LONG_MAX, AnyText, Flag, Integer, Kind, Size

# Each entry is name=default, with any old names after slashes. The default gives the type: yes or
# no for a flag, and digits for a number, which may have a unit.
_REDIS_7 = """
    active-defrag-cycle-max=25 active-defrag-cycle-min=1 active-defrag-ignore-bytes=104857600
    active-defrag-max-scan-fields=1000 active-defrag-threshold-lower=10
    active-defrag-threshold-upper=100 active-expire-effort=1 activedefrag=no activerehashing=yes
    always-show-logo=no aof-rewrite-cpulist/aof_rewrite_cpulist= aof-rewrite-incremental-fsync=yes
    aof-timestamp-enabled=no bgsave-cpulist/bgsave_cpulist= bind-source-addr=
    bio-cpulist/bio_cpulist= cluster-allow-pubsubshard-when-down=yes
    cluster-allow-reads-when-down=no cluster-allow-replica-migration=yes cluster-announce-bus-port=0
    cluster-announce-hostname= cluster-announce-human-nodename= cluster-announce-ip=
    cluster-announce-port=0 cluster-announce-tls-port=0 cluster-config-file=nodes.conf
    cluster-link-sendbuf-limit=0 cluster-migration-barrier=1 cluster-node-timeout=15000
    cluster-port=0 cluster-preferred-endpoint-type=ip
    cluster-replica-no-failover/cluster-slave-no-failover=no
    cluster-replica-validity-factor/cluster-slave-validity-factor=10
    cluster-require-full-coverage=yes crash-log-enabled=yes crash-memcheck-enabled=yes
    disable-thp=yes dynamic-hz=yes hide-user-data-from-log=no ignore-warnings=
    io-threads-do-reads=no io-threads=1 jemalloc-bg-thread=yes lazyfree-lazy-eviction=no
    lazyfree-lazy-expire=no lazyfree-lazy-server-del=no lazyfree-lazy-user-del=no
    lazyfree-lazy-user-flush=no list-compress-depth=0 locale-collate=
    max-new-connections-per-cycle=10 max-new-tls-connections-per-cycle=1
    maxmemory-eviction-tenacity=10 propagation-error-behavior=ignore rdb-del-sync-files=no
    rdb-save-incremental-fsync=yes repl-disable-tcp-nodelay=no repl-diskless-load=disabled
    repl-diskless-sync-delay=5 repl-diskless-sync-max-replicas=0 repl-diskless-sync=yes
    replica-ignore-disk-write-errors=no replica-ignore-maxmemory/slave-ignore-maxmemory=yes
    replica-lazy-flush/slave-lazy-flush=no server-cpulist/server_cpulist= set-proc-title=yes
    socket-mark-id=0 tls-ciphersuites= tls-cluster=no tls-dh-params-file=
    tls-prefer-server-ciphers=no tls-session-cache-size=20480 tls-session-cache-timeout=300
    tls-session-caching=yes
"""
# Directives that `CONFIG GET *` does not list in Redis 7.4: its hidden ones, and those of other
# versions.
_HIDDEN = """
    aof-disable-auto-gc=no cluster-ping-interval=0 key-load-delay=0
    loading-process-events-interval-bytes=2097152 use-exit-on-panic=no watchdog-period=0

    gopher-enabled=no list-max-ziplist-entries=512 list-max-ziplist-value=64
    lua-enable-deprecated-api=no lua-replicate-commands=yes

    aof-load-corrupt-tail-max-size=0 array-slice-size=4096 array-sparse-kmax=10
    array-sparse-kmin=5 cluster-compatibility-sample-ratio=0
    cluster-slot-migration-handoff-max-lag-bytes=1048576
    cluster-slot-migration-max-archived-tasks=32
    cluster-slot-migration-sync-buffer-drain-timeout=60000
    cluster-slot-migration-write-pause-timeout=10000 key-memory-histograms=no
    lazyexpire-nested-arbitrary-keys=yes lookahead=16 repl-rdb-channel=yes
    replica-full-sync-buffer-limit=0 slowlog-entry-max-argc=32 slowlog-entry-max-string-len=128
    stream-idmp-duration=100 stream-idmp-maxsize=100 vset-force-single-threaded-execution=no

    active-defrag-cycle-us=500 availability-zone= cluster-announce-client-ipv4=
    cluster-announce-client-ipv6= cluster-announce-client-port=0
    cluster-announce-client-tls-port=0 cluster-blacklist-ttl=60 cluster-config-save-behavior=sync
    cluster-databases=1 cluster-manual-failover-timeout=5000
    cluster-slot-migration-log-max-len=1000 commandlog-large-reply-max-len=128
    commandlog-large-request-max-len=128 commandlog-reply-larger-than=1048576
    commandlog-request-larger-than=1048576 dual-channel-replication-enabled=no
    events-per-io-thread=2 extended-redis-compatibility=no hash-seed= log-format=legacy
    log-timestamp-format=legacy mptcp=no prefetch-batch-max-size=16 rdb-version-check=strict
    rdma-bind= rdma-completion-vector=-1 rdma-rx-size=1048576 repl-mptcp=no
    slot-migration-max-failover-repl-bytes=0 tls-auto-reload-interval=0
    cluster-message-gossip-perc=10 debug-context= enable-debug-assert=no
    io-threads-always-active=no lua-enable-insecure-api=no min-io-threads-avoid-copy-reply=7
    min-string-size-avoid-copy-reply=16384 min-string-size-avoid-copy-reply-threaded=65536
"""


class _Amount(Integer):
    def read(self, word: str) -> int:
        return super().read(word) if word.startswith("-") else Size().read(word)


def _inert(names: str, kind: Kind[Any], default: object, hidden: bool = False) -> Directive:
    name, *old_names = names.split("/")
    return Directive(
        name, kind, default, old_names=tuple(old_names), hidden=hidden, has_effect=False
    )


def _listed(entries: str, hidden: bool) -> Iterator[Directive]:
    for entry in entries.split():
        names, default = entry.split("=")
        if default in ("yes", "no"):
            yield _inert(names, Flag(), default == "yes", hidden)
        elif default.lstrip("-").isdigit():
            yield _inert(names, _Amount(~LONG_MAX), int(default), hidden)
        else:
            yield _inert(names, AnyText(), default, hidden)


INERT = [
    *_listed(_REDIS_7, hidden=False),
    *_listed(_HIDDEN, hidden=True),
    _inert("cluster-slot-stats-enabled", AnyText(), "no", hidden=True),
    _inert("enable-module-command", AnyText(), "no"),
    _inert("enable-protected-configs", AnyText(), "no"),
    _inert("oom-score-adj", AnyText(), "no"),
    _inert("oom-score-adj-values", AnyWords(), "0 200 800"),
    _inert("proc-title-template", AnyText(), "{title} {listen-addr} {server-mode}"),
    _inert("sanitize-dump-payload", AnyText(), "no"),
]


def _refused(
    names: str,
    kind: Kind[Any],
    default: object,
    reason: str,
    hidden: bool = False,
    change: Mutability = Mutability.LIVE,
) -> Directive:
    name, *old_names = names.split("/")
    return Directive(
        name, kind, default, "", change, tuple(old_names), hidden, has_effect=False, refusal=reason
    )


REFUSED = [
    _refused("cluster-enabled", Flag(), False, "cluster mode is not supported"),
    _refused(
        "loadmodule", AnyWords(), None, "modules are not supported", change=Mutability.UNLISTED
    ),
    _refused(
        "sentinel", AnyWords(), None, "Sentinel mode is not supported", change=Mutability.UNLISTED
    ),
    _refused(
        "tls-auth-clients-user",
        AnyText(),
        "off",
        "logging in by certificate is not supported",
        hidden=True,
    ),
    _refused("import-mode", Flag(), False, "suspending expiry is not supported", hidden=True),
    _refused("rdma-port", Integer(), 0, "RDMA is not supported", hidden=True),
]
