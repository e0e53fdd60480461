"""The settings as CONFIG GET shows them inside a tenant."""

from typing import Any

from shardkv.config.catalog import DIRECTIVES, with_values
from shardkv.config.compound_kinds import OutputLimits, Percentiles, SavePoints
from shardkv.config.kinds import Choice, Flag, Integer
from shardkv.config.settings import Settings
from shardkv.config.tenant import Tenant

# Any other kind of value may be a secret, a path, or about the host's dbs.
_HARMLESS = (Flag, Integer, Choice, OutputLimits, Percentiles, SavePoints)
_BLANK = {
    directive.name: type(directive.default)()
    for directive in DIRECTIVES
    if not isinstance(directive.kind, _HARMLESS)
}


def tenant_view(settings: Settings, tenant: Tenant, db: int, maxclients: int) -> Settings:
    """For a client that has this db selected."""
    appendfsync = settings.appendfsync_of(db)
    policy = settings.db_maxmemory_policy.get(db, settings.maxmemory_policy)
    own: dict[str, Any] = {
        "databases": len(tenant.dbs),
        "port": tenant.number("port") or settings.port,
        "unixsocket": tenant.text("unixsocket"),
        "metrics-port": 0,
        "maxclients": maxclients,
        "maxmemory": tenant.number("maxmemory"),
        "maxmemory-policy": tenant.options.get("maxmemory-policy", policy),
        "compression": tenant.compresses(settings),
        "notify-keyspace-events": tenant.text("notify-keyspace-events"),
        "min-replicas-to-write": tenant.number(
            "min-replicas-to-write", settings.min_replicas_to_write
        ),
    }
    if appendfsync == "off":
        own |= {"appendonly": False, "appendfsync": "no", "save": []}
    else:
        own["appendfsync"] = appendfsync
    return with_values(settings, _BLANK | own)
