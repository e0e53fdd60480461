"""The one table of directives. Parsing, CONFIG, --help and the reference page derive from it."""

# ruff: noqa: RUF009 - directive() returns a field with a default factory

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardkv.config.compound_kinds import (
    Addresses,
    Choices,
    OutputLimits,
    Percentiles,
    PerDatabase,
    Renames,
    SavePoints,
    ShutdownOptions,
    Users,
)
from shardkv.config.directive import Mutability, directive
from shardkv.config.kinds import (
    DB_FSYNC,
    INT_MAX,
    MAX_DATABASES,
    MAX_WORKERS,
    POLICY,
    AnyText,
    Choice,
    Directory,
    EventClasses,
    FileName,
    FilePath,
    Flag,
    Frequency,
    Integer,
    Label,
    Octal,
    Password,
    Size,
    SizeOrPercent,
)
from shardkv.config.master_address import HostAndPort
from shardkv.config.tenant_options import TenantLines, WorkerPin
from shardkv.config.times import Duration

MB = 2**20

STARTUP, PROTECTED, UNLISTED = Mutability.STARTUP, Mutability.PROTECTED, Mutability.UNLISTED
FLAG, PATH, SIZE = Flag(), FilePath(), Size()
INT, LONG, PORT = Integer(0, INT_MAX), Integer(), Integer(0, 65535)


@dataclass(frozen=True, repr=False)  # a repr would put passwords into logs
class Settings:
    """A field is a directive with underscores for dashes. All values are plain msgpack data."""

    # Listening and clients
    port: int = directive(PORT, 6379, "TCP port; 0 turns plain TCP off.", STARTUP)
    bind: list[str] = directive(
        Addresses(),
        ["127.0.0.1", "-::1"],
        "Addresses to listen on; a leading - makes one optional.",
        STARTUP,
    )
    unixsocket: str = directive(PATH, "", "Unix socket to listen on.", STARTUP)
    unixsocketperm: int = directive(
        Octal(0, 0o777), 0, "Mode of the Unix socket; 0 leaves it to the umask.", STARTUP
    )
    unixsocketgroup: str = directive(AnyText(), "", "Group of the Unix socket.", STARTUP)
    tcp_backlog: int = directive(INT, 511, "Connections that may wait to be accepted.", STARTUP)
    tcp_keepalive: int = directive(INT, 300, "Seconds of silence before a keepalive probe.")
    timeout: int = directive(INT, 0, "Seconds before an idle client is closed; 0 is never.")
    maxclients: int = directive(Integer(1, 2**32 - 1), 10000, "Most clients, over all workers.")
    proto_max_bulk_len: int = directive(Size(MB), 512 * MB, "Longest argument or string.")
    client_query_buffer_limit: int = directive(
        Size(MB), 1024 * MB, "Most input held for one client."
    )
    client_output_buffer_limit: dict[str, list[int]] = directive(
        OutputLimits(),
        {"normal": [0, 0, 0], "replica": [256 * MB, 64 * MB, 60], "pubsub": [32 * MB, 8 * MB, 60]},
        "Unread output at which a client is closed: at once, or after some seconds.",
    )

    # Workers and databases
    workers: int = directive(
        Integer(0, MAX_WORKERS), 0, "Shared workers; 0 is one per usable core, at least 2."
    )
    databases: int = directive(Integer(1, MAX_DATABASES), 16, "Number of dbs.")
    db_shard: dict[int, str] = directive(
        PerDatabase(WorkerPin(), "WORKER|own", unset="default"),
        {},
        "Pins a db to a worker, or gives it one of its own.",
    )
    auto_isolate: int = directive(
        Integer(0, MAX_WORKERS),
        2,
        "Most extra workers for separating dbs that delay others; 0 turns that off.",
    )
    db_name: dict[int, str] = directive(
        PerDatabase(Label(), "NAME", unset=""), {}, "Labels a db in INFO, metrics and tools."
    )
    tenant: dict[str, dict[str, str]] = directive(
        TenantLines(), {}, "Creates a tenant, or sets some of its options.", UNLISTED
    )
    hz: int = directive(Frequency(0, INT_MAX), 10, "Expiry cycles a second, from 1 to 500.")

    # Persistence
    dir: str = directive(Directory(), "./shardkv-data", "Data directory.", PROTECTED)
    dbfilename: str = directive(
        FileName(if_empty="dump.rdb"),
        "dump.rdb",
        "The RDB file in dir that is imported and published.",
        PROTECTED,
    )
    publish_snapshot: bool = directive(
        FLAG, True, "Also writes every snapshot, whole, to dbfilename in dir."
    )
    appendfilename: str = directive(
        FileName(), "appendonly.aof", "Redis's AOF in dir, to import.", STARTUP
    )
    appenddirname: str = directive(
        FileName(), "appendonlydir", "Redis's AOF directory in dir, to import.", STARTUP
    )
    save: list[list[int]] = directive(
        SavePoints(),
        [[3600, 1], [300, 100], [60, 10000]],
        'Takes a snapshot after that long and that many changes; "" is never.',
    )
    stop_writes_on_bgsave_error: bool = directive(
        FLAG, True, "Refuses writes while the last snapshot has failed."
    )
    rdbcompression: bool = directive(FLAG, True, "Compresses long strings in snapshots.")
    rdbchecksum: bool = directive(FLAG, True, "Ends snapshots with a checksum.", STARTUP)
    rdb_key_save_delay: int = directive(
        Integer(~INT_MAX, INT_MAX),
        0,
        "Microseconds that a snapshot waits per key, for tests.",
        hidden=True,
    )
    appendonly: bool = directive(FLAG, True, "Logs every write before acknowledging it.")
    appendfsync: str = directive(
        Choice("everysec", "always", "no"), "everysec", "When the log is synced to disk."
    )
    db_appendfsync: dict[int, str] = directive(
        PerDatabase(DB_FSYNC, "POLICY", unset="default"),
        {},
        "The same for one db; off keeps it out of logs and snapshots.",
    )
    aof_use_rdb_preamble: bool = directive(
        FLAG, True, "Rewrites the log as a snapshot instead of as commands."
    )
    aof_load_truncated: bool = directive(FLAG, True, "Loads a log whose last write is torn.")
    auto_aof_rewrite_percentage: int = directive(
        INT, 100, "Growth of the log that starts a rewrite; 0 is never."
    )
    auto_aof_rewrite_min_size: int = directive(
        SIZE, 64 * MB, "Smallest log that is rewritten unasked."
    )
    keep_history: int = directive(
        Duration(), 0, "How long older logs are kept for `shardkv restore --until`; 0 is off."
    )
    no_appendfsync_on_rewrite: bool = directive(
        FLAG, False, "Leaves the log unsynced during a snapshot or rewrite."
    )

    # Memory
    maxmemory: int = directive(SIZE, 0, "Limit on the data in all dbs; 0 is none.")
    maxmemory_policy: str = directive(POLICY, "noeviction", "What is evicted at the limit.")
    maxmemory_samples: int = directive(Integer(1, 64), 5, "Keys compared for each eviction.")
    maxmemory_clients: int = directive(
        SizeOrPercent(), 0, "Limit on all clients' buffers, or their share of maxmemory."
    )
    db_maxmemory: dict[int, int] = directive(
        PerDatabase(SIZE, "SIZE", unset="0"), {}, "Limit on the data in one db; 0 is none."
    )
    db_maxmemory_policy: dict[int, str] = directive(
        PerDatabase(POLICY, "POLICY", unset="default"),
        {},
        "What one db evicts; default follows maxmemory-policy.",
    )
    compression: bool = directive(FLAG, True, "Compresses values in memory while they are unused.")
    lfu_log_factor: int = directive(INT, 10, "How slowly a key's frequency counter grows.")
    lfu_decay_time: int = directive(INT, 1, "Idle minutes that lower that counter by one.")

    # Encodings
    hash_max_listpack_entries: int = directive(
        LONG, 512, "Most fields in a compact hash.", old="hash-max-ziplist-entries"
    )
    hash_max_listpack_value: int = directive(
        SIZE, 64, "Longest field or value in a compact hash.", old="hash-max-ziplist-value"
    )
    set_max_intset_entries: int = directive(LONG, 512, "Most members in a compact set of integers.")
    set_max_listpack_entries: int = directive(LONG, 128, "Most members in any other compact set.")
    set_max_listpack_value: int = directive(LONG, 64, "Longest member in a compact set.")
    zset_max_listpack_entries: int = directive(
        LONG, 128, "Most members in a compact sorted set.", old="zset-max-ziplist-entries"
    )
    zset_max_listpack_value: int = directive(
        SIZE, 64, "Longest member in a compact sorted set.", old="zset-max-ziplist-value"
    )
    list_max_listpack_size: int = directive(
        Integer(~INT_MAX, INT_MAX),
        -2,
        "Most items in a compact list; -1 to -5 mean 4 to 64 KB.",
        old="list-max-ziplist-size",
    )
    stream_node_max_entries: int = directive(LONG, 100, "Most entries in a chunk of a stream.")
    stream_node_max_bytes: int = directive(SIZE, 4096, "Largest chunk of a stream.")
    hll_sparse_max_bytes: int = directive(SIZE, 3000, "Largest sparse HyperLogLog.")

    # Replication
    replicaof: str = directive(
        HostAndPort(), "", "The master to follow; REPLICAOF changes it.", STARTUP, old="slaveof"
    )
    masteruser: str = directive(AnyText(), "", "User on the master.", old="primaryuser")
    masterauth: str = directive(Password(), "", "Password on the master.", old="primaryauth")
    replica_read_only: bool = directive(
        FLAG, True, "A replica refuses its clients' writes.", old="slave-read-only"
    )
    replica_serve_stale_data: bool = directive(
        FLAG, True, "A replica serves while its link is down.", old="slave-serve-stale-data"
    )
    replica_priority: int = directive(
        INT, 100, "Sentinel promotes the lowest first, and never 0.", old="slave-priority"
    )
    replica_announced: bool = directive(FLAG, True, "Sentinel tells clients of this replica.")
    replica_announce_ip: str = directive(
        AnyText(), "", "The address that a replica gives its master.", old="slave-announce-ip"
    )
    replica_announce_port: int = directive(
        PORT, 0, "The port that a replica gives its master.", old="slave-announce-port"
    )
    repl_timeout: int = directive(Integer(1, INT_MAX), 60, "Seconds of silence that end a link.")
    repl_ping_replica_period: int = directive(
        Integer(1, INT_MAX), 10, "Seconds between a master's pings.", old="repl-ping-slave-period"
    )
    repl_backlog_size: int = directive(
        Size(1), 16 * MB, "Recent writes kept in memory, for partial resyncs."
    )
    repl_backlog_disk_size: int = directive(
        SIZE, 8192 * MB, "Older writes kept on disk, for a slow replica or during a full sync."
    )
    repl_backlog_ttl: int = directive(
        INT, 3600, "Seconds for which a master without replicas keeps its backlog; 0 is for ever."
    )
    min_replicas_to_write: int = directive(
        INT, 0, "Refuses writes unless so many replicas are in touch.", old="min-slaves-to-write"
    )
    min_replicas_max_lag: int = directive(
        INT, 10, "Seconds within which those must have been heard.", old="min-slaves-max-lag"
    )
    shutdown_timeout: int = directive(INT, 10, "Seconds for which a stop waits for replicas.")

    # Access
    protected_mode: bool = directive(
        FLAG, True, "Serves only local clients while the default user has no password."
    )
    requirepass: str = directive(Password(), "", "Password of the default user.")
    user: list[list[str]] = directive(Users(), [], "Declares an ACL user.", UNLISTED)
    aclfile: str = directive(PATH, "", "File of ACL users.", STARTUP)
    acllog_max_len: int = directive(LONG, 128, "Entries kept by ACL LOG.")
    acl_pubsub_default: str = directive(
        Choice("allchannels", "resetchannels"), "resetchannels", "Channels that a new user may use."
    )
    rename_command: dict[str, str] = directive(
        Renames(), {}, 'Renames a command; "" removes it.', UNLISTED
    )
    enable_debug_command: str = directive(
        Choice("no", "yes", "local"), "no", "Who may run DEBUG.", STARTUP
    )

    # TLS
    tls_port: int = directive(PORT, 0, "TLS port; 0 is off.", STARTUP)
    tls_cert_file: str = directive(PATH, "", "The server's certificate, in PEM.", PROTECTED)
    tls_key_file: str = directive(PATH, "", "The server's private key, in PEM.", PROTECTED)
    tls_key_file_pass: str = directive(Password(), "", "Passphrase of that key.", PROTECTED)
    tls_ca_cert_file: str = directive(
        PATH, "", "Authorities that sign clients' certificates.", PROTECTED
    )
    tls_ca_cert_dir: str = directive(PATH, "", "Directory of such authorities.", PROTECTED)
    tls_auth_clients: str = directive(
        Choice("no", "yes", "optional"), "yes", "Whether clients must show a certificate."
    )
    tls_protocols: str = directive(
        Choices("tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"),
        "",
        "TLS versions; none given means 1.2 and 1.3.",
    )
    tls_ciphers: str = directive(AnyText(), "", "OpenSSL cipher list for TLS 1.2 and older.")
    tls_replication: bool = directive(FLAG, False, "Connects to the master with TLS.")
    tls_client_cert_file: str = directive(
        PATH, "", "Certificate to show a master, if not the server's.", PROTECTED
    )
    tls_client_key_file: str = directive(PATH, "", "Its private key.", PROTECTED)
    tls_client_key_file_pass: str = directive(Password(), "", "Passphrase of that key.", PROTECTED)

    # Events, scripts and figures
    notify_keyspace_events: str = directive(
        EventClasses(), "", "Classes of keyspace events to publish."
    )
    tracking_table_max_keys: int = directive(
        LONG, 1000000, "Most keys tracked for client-side caches; 0 is no limit."
    )
    busy_reply_threshold: int = directive(
        LONG,
        5000,
        "Milliseconds before a running script makes others get BUSY.",
        old="lua-time-limit",
    )
    slowlog_log_slower_than: int = directive(
        Integer(-1),
        10000,
        "Microseconds that put a command in SLOWLOG; -1 is off.",
        old="commandlog-execution-slower-than",
    )
    slowlog_max_len: int = directive(
        LONG, 128, "Entries kept by SLOWLOG.", old="commandlog-slow-execution-max-len"
    )
    latency_monitor_threshold: int = directive(
        LONG, 0, "Milliseconds that put an event in LATENCY; 0 is off."
    )
    latency_tracking: bool = directive(FLAG, True, "Keeps a latency histogram per command.")
    latency_tracking_info_percentiles: list[str] = directive(
        Percentiles(), ["50", "99", "99.9"], "Percentiles in INFO latencystats."
    )
    metrics_port: int = directive(PORT, 0, "HTTP port of /metrics and /healthz; 0 is off.", STARTUP)

    # The process
    logfile: str = directive(PATH, "", 'Log file; "" logs to the console.', STARTUP)
    loglevel: str = directive(
        Choice("debug", "verbose", "notice", "warning", "nothing"),
        "notice",
        "Least level that is logged.",
    )
    syslog_enabled: bool = directive(FLAG, False, "Also sends the log to syslog.", STARTUP)
    syslog_ident: str = directive(AnyText(), "redis", "The program's name in syslog.", STARTUP)
    syslog_facility: str = directive(
        Choice("user", *(f"local{number}" for number in range(8))),
        "local0",
        "The facility in syslog.",
        STARTUP,
    )
    pidfile: str = directive(PATH, "", "File that holds the supervisor's process id.", STARTUP)
    daemonize: bool = directive(FLAG, False, "Runs in the background.", STARTUP)
    supervised: str = directive(
        Choice("upstart", "systemd", "auto", "no"),
        "no",
        "The service manager; systemd is told whenever NOTIFY_SOCKET is set.",
        STARTUP,
    )
    shutdown_on_sigterm: str = directive(
        ShutdownOptions(), "default", "Options of the SHUTDOWN that SIGTERM runs."
    )
    shutdown_on_sigint: str = directive(
        ShutdownOptions(), "default", "Options of the SHUTDOWN that SIGINT runs."
    )

    # The rest are not directives.
    config_file: str = ""
    appendonly_given: bool = False  # The file or a flag stated `appendonly`.
    # The values of the directives that have no effect.
    remembered: dict[str, bool | int | str] = field(default_factory=dict)
    # What follows from the tenants: the dbs of each `appendfsync`, and those of deleted tenants.
    tenant_appendfsync: dict[str, list[int]] = field(default_factory=dict)
    retired_dbs: list[int] = field(default_factory=list)
    # For each field that `adjusted` has changed, the value that was configured.
    configured: dict[str, Any] = field(default_factory=dict)

    def adjusted(self, **values: Any) -> "Settings":
        """A copy with values that the server has worked out, which CONFIG REWRITE leaves out."""
        configured = {name: getattr(self, name) for name in values} | self.configured
        return replace(self, **values, configured=configured)

    def appendfsync_of(self, db: int) -> str:
        exceptions = self.dbs_by_appendfsync.items()
        return next((policy for policy, dbs in exceptions if db in dbs), self.appendfsync)

    def unlogged_dbs(self) -> frozenset[int]:
        return self.dbs_by_appendfsync["off"]

    @cached_property
    def dbs_by_appendfsync(self) -> dict[str, frozenset[int]]:
        """The dbs that have a policy of their own. A tenant's option comes before `db-appendfsync`.

        Tenants may have many thousands of dbs, so those are handled only as whole sets.
        """
        groups = {policy: set(dbs) for policy, dbs in self.tenant_appendfsync.items()}
        groups.setdefault("off", set()).update(self.retired_dbs)
        for db, policy in self.db_appendfsync.items():
            if not any(db in dbs for dbs in groups.values()):
                groups.setdefault(policy, set()).add(db)
        return {policy: frozenset(dbs) for policy, dbs in groups.items()}

    def as_fields(self) -> dict[str, Any]:
        """As shared state has them. The values are not copied, since none is changed in place."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def as_configured(self) -> "Settings":
        return replace(self, **self.configured, configured={})
