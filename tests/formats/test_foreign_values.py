import pytest

from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.reader import RdbReader
from shardkv.formats.source import source_of

MODULE_ID = b"\x81" + bytes(range(1, 9))
ITEMS = b"\1\5" + b"\2\x81" + b"\xff" * 8 + b"\3four" + b"\4eight..." + b"\5\2hi" + b"\0"
# The array is as Redis 8.8 writes it: a cursor, and an element of each kind.
ARRAY = b"\4\1\x40\x4c" + b"\0\3\1x" + b"\1\0\2yz" + b"\2\2" + bytes(8) + b"\3\1" + bytes(8)
FOREIGN = {
    "array": b"\x1c\1k" + ARRAY,
    "module type": b"\7\1k" + MODULE_ID + ITEMS,
    "metadata": b"\xf3\1kmet" + ITEMS + b"\0\1k\1v",
}
LONG_EXPIRED = b"\xfc\1" + bytes(7)


def read(local, body, wanted, only_keys=True):
    data = b"REDIS0014" + body + b"\xfe\3\0\4mine\1v\xff" + bytes(8)
    database = local.keyspace.database
    reader = RdbReader(source_of(data), lambda db: database(db) if db in wanted else None, 1000)
    reader.only_keys = only_keys
    while reader.step():
        pass
    return reader.keys


@pytest.mark.parametrize("kind", FOREIGN)
def test_it_is_passed_over_only_in_a_db_that_is_not_wanted(local, kind):
    body = b"\xfe\0" + LONG_EXPIRED + FOREIGN[kind]
    assert read(local, body, {3}) == 1
    with pytest.raises(FormatError, match=kind):
        read(local, body, {0})


def test_what_a_module_keeps_apart_from_keys_stops_only_an_import(local):
    body = b"\xf7" + MODULE_ID + b"\2\1" + ITEMS
    assert read(local, body, {3}) == 1
    with pytest.raises(FormatError, match="module type"):
        read(local, body, {3}, only_keys=False)
