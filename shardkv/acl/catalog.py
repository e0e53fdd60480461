"""The command names and categories that ACL rules can refer to."""

from typing import Final, final

CATEGORIES: Final = (
    b"keyspace read write set sortedset list hash string bitmap hyperloglog geo stream pubsub"
    b" admin fast slow blocking dangerous connection transaction scripting"
).split()
# Redis 8.8 or Valkey 9.1 has these and shardkv does not. A rule may name them, to no effect.
FOREIGN_NAMES: Final = frozenset(
    b"@array arcount ardel ardelrange arget argetrange argrep arinfo arinsert arlastitems arlen"
    b" armget armset arnext arop arring arscan arseek arset client|capa client|import-source"
    b" clusterscan cluster|cancelslotmigrations cluster|flushslot cluster|getslotmigrations"
    b" cluster|migrateslots cluster|migration cluster|slot-stats cluster|syncslots commandlog"
    b" commandlog|get commandlog|help commandlog|len commandlog|reset delex delifeq digest hotkeys"
    b" hotkeys|get hotkeys|help hotkeys|reset hotkeys|start hotkeys|stop increx msetex script|show"
    b" trimslots vadd vcard vdim vemb vgetattr vinfo vismember vlinks vrandmember vrange vrem"
    b" vsetattr vsim".split()
)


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
