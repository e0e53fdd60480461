"""The data directory, without a server."""

from dataclasses import replace

import trio

from shardkv.persistence.files import sync_path
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest, ShardFiles


async def test_a_shard_may_be_retired_while_the_logs_are_synced(tmp_path, monkeypatch):
    with DataDirectory.locked(tmp_path) as directory:
        await directory.make_shard_directories(2)
        await directory.commit(lambda _: Manifest([0], [ShardFiles(logs=["log-1.aof"])] * 2))
        kept, dropped = directory.files("log-1.aof")
        await directory.create_logs([kept, dropped])
        synced = []

        async def retire():
            await directory.commit(lambda old: replace(old, shards=old.shards[:1]))
            await directory.remove_unused()

        def sync_beside_a_retirement(path):
            if path == kept:
                trio.from_thread.run(retire)
            sync_path(path)
            synced.append(path)

        target = "shardkv_supervisor.persistence.directory.sync_path"
        monkeypatch.setattr(target, sync_beside_a_retirement)
        await directory.sync_logs()
        assert (kept in synced, dropped in synced) == (True, False)
