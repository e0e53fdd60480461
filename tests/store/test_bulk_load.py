import random

import pytest

from shardkv.store.table.bulk_load import table_of, table_of_keys
from shardkv.store.table.table import Table
from shardkv.store.types.packed import pack


@pytest.mark.parametrize("count", [0, 1, 6, 3000])
@pytest.mark.parametrize("width", [0, 8])
def test_it_is_the_table_that_putting_each_key_makes(count, width):
    rng = random.Random(count)
    keys = [b"%d" % n + b"." * rng.choice([0, 9, 70, 251, 252, 400]) for n in range(count)]
    contents = {key: rng.randbytes(width) for key in keys}
    table = table_of(b"".join(contents[key] + pack([key]) for key in keys), count, width)
    expected = Table()
    expected.reserve(count)
    for key in keys:
        expected.put(key, contents[key])
    assert (table.count, table.footprint()) == (count, expected.footprint())
    for key in keys:
        assert table.find(key)
        assert table.data() == contents[key]
        assert table.remove(key)
    assert (table.count, table.footprint()) == (0, Table().footprint())


def test_long_keys_are_kept_as_they_are():
    keys = [b"", b"a" * 255, b"b" * 256, b"c" * 100_000]
    table = table_of_keys(keys)
    assert table.count == len(keys)
    assert all(table.find(key) and table.data() == b"" for key in keys)
    assert table.key() is keys[-1]
