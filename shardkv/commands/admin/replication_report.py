"""The state of replication, and the fields of INFO that show it."""

from dataclasses import dataclass, field
from typing import Any

from shardkv.config.settings import Settings
from shardkv.engine.roles import Role

LINK_STATES = ("up", "sync", "down", "halted")
_STATE_BY_ROLE_NAME = {"connected": "up", "sync": "sync"}
_ONE_LINE = str.maketrans("\r\n", "  ")


@dataclass(frozen=True)
class LinkReport:
    """A replica's link to its master."""

    host: str = ""
    port: int = 0
    state: str = "connect"  # As ROLE names it.
    applied: int = 0
    received: int = 0
    silence: int = -1  # Seconds.
    down_for: int = -1  # Seconds, or -1 if it has never been up.
    has_synced: bool = False
    workers_are_sound: bool = False
    is_halted: bool = False  # It stays down until the next REPLICAOF.
    error: str = ""
    snapshot_size: int = 0
    snapshot_read: int = 0


@dataclass(frozen=True)
class ReplicationReport:
    history: str = ""  # The replication id. Empty until the replicator has run.
    offset: int = 0
    is_behind: bool = False  # The offset may lack writes that have been acknowledged.
    previous: str = ""
    previous_end: int = -1
    backlog_start: int | None = None
    backlog_disk: int = 0
    replicas: list[dict[str, Any]] = field(default_factory=list)  # Each one's fields in INFO.
    syncs: dict[str, int] = field(default_factory=dict)
    link: LinkReport | None = None

    def summary(self) -> dict[str, int | str]:
        """The link's state and the lag, for INFO, the metrics and `shardkv top`.

        It has only what applies. Of several replicas, the figures are those of the worst.
        """
        fields: dict[str, int | str] = {}
        if (link := self.link) is not None:
            state = "halted" if link.is_halted else _STATE_BY_ROLE_NAME.get(link.state, "down")
            fields = {"link": state, "link_unapplied": max(link.received - link.applied, 0)}
            if state == "up":
                fields["link_silence"] = link.silence
        if self.replicas:
            online = [each for each in self.replicas if each["state"] == "online"]
            # One that has acknowledged nothing yet shows 0, however little it lacks.
            offsets = [each["offset"] for each in online if each["offset"]]
            fields |= {
                "replicas": len(online),
                "replicas_syncing": len(self.replicas) - len(online),
                "replica_lag_bytes": max(self.offset - min(offsets, default=self.offset), 0),
                "replica_silence": max((each["lag"] for each in online), default=0),
            }
        return fields


def replication_fields(
    report: ReplicationReport, settings: Settings, role: Role, failover_state: str, run_id: str
) -> dict[str, object]:
    """Sentinel reads the link's fields only after `role`."""
    fields: dict[str, object] = {"role": "master" if report.link is None else "slave"}
    if report.link is not None:
        fields |= _link_fields(report.link, settings)
    fields["connected_slaves"] = len(report.replicas)
    if settings.min_replicas_to_write and settings.min_replicas_max_lag:
        fields["min_slaves_good_slaves"] = role.good_replicas
    for number, replica in enumerate(report.replicas):
        fields[f"slave{number}"] = ",".join(f"{name}={value}" for name, value in replica.items())
    if summary := report.summary():
        fields["repl_summary"] = ",".join(f"{name}={value}" for name, value in summary.items())
    if report.is_behind:
        fields["master_repl_offset_behind"] = 1
    start = report.backlog_start
    return fields | {
        "master_failover_state": failover_state,
        "master_replid": report.history or run_id,
        "master_replid2": report.previous or "0" * 40,
        "master_repl_offset": report.offset if report.link is None else report.link.applied,
        "second_repl_offset": report.previous_end + 1 if report.previous else -1,
        "repl_backlog_active": int(start is not None),
        "repl_backlog_size": settings.repl_backlog_size,
        "repl_backlog_first_byte_offset": 0 if start is None else start + 1,
        "repl_backlog_histlen": 0 if start is None else report.offset - start,
        "repl_backlog_on_disk": report.backlog_disk,
    }


def _link_fields(link: LinkReport, settings: Settings) -> dict[str, object]:
    is_up = link.state == "connected"
    fields: dict[str, object] = {
        "master_host": link.host,
        "master_port": link.port,
        "master_link_status": "up" if is_up else "down",
        "master_last_io_seconds_ago": link.silence if is_up else -1,
        "master_sync_in_progress": int(link.state == "sync"),
        "slave_read_repl_offset": link.received,
        "slave_repl_offset": link.applied,
    }
    if link.state == "sync":
        size, read = link.snapshot_size, link.snapshot_read
        fields |= {
            "master_sync_total_bytes": size,
            "master_sync_read_bytes": read,
            "master_sync_left_bytes": size - read if size > 0 else -1,
            "master_sync_perc": f"{100 * read / size if size > 0 else 0:.2f}",
            "master_sync_last_io_seconds_ago": link.silence,
        }
    if not is_up:
        fields["master_link_down_since_seconds"] = link.down_for
    may_be_promoted = link.has_synced and link.workers_are_sound
    return fields | {
        "master_link_halted": int(link.is_halted),
        "master_link_error": link.error.translate(_ONE_LINE),
        # Sentinel never promotes a replica whose priority is 0.
        "slave_priority": settings.replica_priority if may_be_promoted else 0,
        "slave_read_only": int(settings.replica_read_only),
        "replica_announced": int(settings.replica_announced),
    }
