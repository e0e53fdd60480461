"""Ways to damage a copy of the sample directory, each with the file and the cause to be named."""

import shutil

from support.disks import edit


def _replace(name, old, new):
    def damage(directory):
        assert old in (directory / name).read_bytes()
        edit(directory / name, lambda data: data.replace(old, new, 1))

    return damage


def _cut(name, size_of):
    return lambda directory: edit(directory / name, lambda data: data[: size_of(data)])


def _remove(name):
    return lambda directory: (directory / name).unlink()


LOG, LAST_LOG, BASE = "shard-1/log-2.aof", "shard-1/log-4.aof", "shard-1/base-2.rdb"

DAMAGE = {
    "middle of a log": (_replace(LOG, b"\n#67", b"\n\0\0\0"), LOG, "corrupt"),
    "length": (_replace(LAST_LOG, b"#25", b"#95"), LAST_LOG, "corrupt"),
    "logged value": (_replace(LAST_LOG, b"count", b"mount"), LAST_LOG, "checksum"),
    "log cut between batches": (_cut(LOG, lambda data: data.rindex(b"#")), LOG, "truncated"),
    "log emptied": (_cut(LOG, lambda data: 0), LOG, "truncated"),
    "RDB value": (_replace(BASE, b"odd", b"add"), BASE, "checksum"),
    "RDB type": (_replace(BASE, b"\0\7in-base", b"\x1c\7in-base"), BASE, "corrupt"),
    "RDB cut": (_cut(BASE, lambda data: len(data) - 9), BASE, "truncated"),
    "log missing": (_remove(LAST_LOG), LAST_LOG, "missing"),
    "RDB missing": (_remove(BASE), BASE, "missing"),
    "shard missing": (lambda directory: shutil.rmtree(directory / "shard-1"), BASE, "missing"),
    "manifest missing": (_remove("manifest"), "manifest", "missing"),
    "manifest changed": (_replace("manifest", b"log-4", b"log-5"), "manifest", "checksum"),
}
