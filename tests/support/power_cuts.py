"""A real server's file operations are recorded, then cut at every point.

A file keeps only what had been synced. Each directory is tried both with the names that had been
synced and with those that it had at the time, since a rename can reach the disk unasked.
"""

import itertools
import shutil

import trio

from shardkv.config.settings import Settings
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.redis_files import RedisFiles
from shardkv_supervisor.tools.offline_load import Examiner


def disks_after_each(events):
    """Every distinct outcome of a power cut, with the count that had been promised by then."""
    contents, synced_names, names, promised = {}, {}, {}, 0
    seen = set()
    for event in events:
        if "inode" in event:
            contents[event["inode"]] = bytes.fromhex(event["content"])
        if "folder" in event:
            synced_names[event["folder"]] = event["entries"]
        names = event.get("names", names)
        promised = event.get("promised", promised)
        for sources in itertools.product([synced_names, names], repeat=len(names)):
            chosen = {f: source.get(f, {}) for f, source in zip(names, sources, strict=True)}
            files = frozenset(
                (f"{folder}/{name}", contents.get(inode, b""))
                for folder, entries in chosen.items()
                if folder == "." or folder in chosen["."]
                for name, inode in entries.items()
                if inode is not None
            )
            if (files, promised) not in seen:
                seen.add((files, promised))
                yield dict(files), promised


def keys_after_start(files, folder):
    """The contents that a start would find, by db and key. None if it would start afresh."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    with DataDirectory.locked(folder) as directory:
        if not directory.read_manifest() or directory.manifest.importing:
            return None
        trio.run(RedisFiles.find, Settings(dir=str(folder))).refuse_news(directory.manifest)
        contents = {}
        for shard in range(directory.manifest.workers):
            finding = Examiner(directory, lambda count: None).shard(shard)
            assert not finding.damage, sorted(files)
            for db in finding.context.keyspace.owned:
                contents |= {(db.index, entry.key): entry.content for entry in db.entries()}
    return contents
