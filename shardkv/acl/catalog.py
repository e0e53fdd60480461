"""What rules need to know about commands."""

from typing import Final, final

CATEGORIES: Final = (
    b"keyspace read write set sortedset list hash string bitmap hyperloglog geo stream pubsub"
    b" admin fast slow blocking dangerous connection transaction scripting"
).split()


@final
class Catalog:
    """Numbers commands from 0, in the order that they are added."""

    def __init__(self) -> None:
        self.names: list[bytes] = []
        self.by_name: dict[bytes, list[int]] = {}  # a command, then its subcommands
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
