"""The configured sizes up to which values keep their compact encodings."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.config.settings import Settings


@final
class Limits:
    """A keyspace has one, which its dbs and their values share. CONFIG SET changes it in place."""

    def __init__(self) -> None:
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        self.hash_entries: i64 = settings.hash_max_listpack_entries
        self.hash_value: i64 = settings.hash_max_listpack_value
        self.intset_entries: i64 = settings.set_max_intset_entries
        self.set_entries: i64 = settings.set_max_listpack_entries
        self.set_value: i64 = settings.set_max_listpack_value
        self.zset_entries: i64 = settings.zset_max_listpack_entries
        self.zset_value: i64 = settings.zset_max_listpack_value
        self.list_size: i64 = settings.list_max_listpack_size
        self.stream_node_entries: i64 = settings.stream_node_max_entries
        self.stream_node_bytes: i64 = settings.stream_node_max_bytes
        self.hll_sparse_bytes: i64 = settings.hll_sparse_max_bytes
        self.string_bytes: i64 = settings.proto_max_bulk_len


# For a value that consults no limit, or that is only read. Nothing configures it.
DEFAULT_LIMITS: Final = Limits()
