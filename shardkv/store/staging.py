"""A db's next content, built up beside it where no client can see it."""

from typing import Final

from shardkv.store.database import ChangedDbs, Database
from shardkv.store.journal import Journal
from shardkv.store.keyspace import Keyspace
from shardkv.store.observers import KeyspaceObserver

STAGING_INDEX: Final = -1  # what a log selects in order to fill it


def new_staging_db(keyspace: Keyspace, db: Database) -> Database:
    """It has the db's index, and so its limit and policy."""
    stage = Database(
        db.index,
        keyspace.execution,
        db.limits,
        Journal(),
        keyspace.lazyfree,
        KeyspaceObserver(),
        [],
        ChangedDbs(),
    )
    stage.access = db.access
    stage.compresses = db.compresses
    return stage


def swap_in(keyspace: Keyspace, stage: Database, db: Database) -> None:
    keyspace.journal.changes += stage.size() + 1
    db.take_keys_of(stage)
