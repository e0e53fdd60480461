"""The command names and categories that ACL rules can refer to."""

from typing import Final, final

CATEGORIES: Final = (
    b"keyspace read write set sortedset list hash string bitmap hyperloglog geo stream pubsub"
    b" admin fast slow blocking dangerous connection transaction scripting"
).split()
# Redis 8.8, its modules or Valkey 9.1 have these, and shardkv does not. A rule may name them, to no
# effect.
_FOREIGN_NAMES: Final = frozenset(
    b"@array @bloom @cms @cuckoo @json @search @tdigest @timeseries @topk"
    b" arcount ardel ardelrange arget argetrange argrep arinfo arinsert arlastitems arlen"
    b" armget armset arnext arop arring arscan arseek arset client|capa client|import-source"
    b" clusterscan cluster|cancelslotmigrations cluster|flushslot cluster|getslotmigrations"
    b" cluster|migrateslots cluster|migration cluster|slot-stats cluster|syncslots commandlog"
    b" commandlog|get commandlog|help commandlog|len commandlog|reset hotkeys"
    b" hotkeys|get hotkeys|help hotkeys|reset hotkeys|start hotkeys|stop script|show"
    b" trimslots vadd vcard vdim vemb vgetattr vinfo vismember vlinks vrandmember vrange vrem"
    b" vsetattr vsim".split()
)
# The commands of those modules are named like "json.get".
_MODULES: Final = frozenset(b"_ft bf cf cms ft json search tdigest timeseries topk ts".split())


def is_foreign(name: bytes) -> bool:
    """Whether a lower-case command or "@category" is one that only other servers have."""
    module, _, own_name = name.partition(b".")
    return name in _FOREIGN_NAMES or (module in _MODULES and len(own_name) > 0)


@final
class Catalog:
    """Numbers commands from 0, in the order that they are added."""

    def __init__(self) -> None:
        self.names: list[bytes] = []
        self.by_name: dict[bytes, list[int]] = {}  # A command's number, then its subcommands'.
        self.by_category: dict[bytes, list[int]] = {category: [] for category in CATEGORIES}

    def add(self, name: bytes, categories: list[str]) -> None:
        """A subcommand is named like b"client|setname", and comes after its parent."""
        number = len(self.names)
        self.names.append(name)
        self.by_name[name] = [number]
        if b"|" in name:
            self.by_name[name.partition(b"|")[0]].append(number)
        for category in categories:
            self.by_category[category.encode()].append(number)
