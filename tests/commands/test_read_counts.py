"""Which lookups count as hits and misses, in commands that both read and write."""

import pytest


@pytest.mark.parametrize(
    ("line", "hits", "misses"),
    [
        ("SET k w XX", 0, 0),
        ("SET k w XX GET", 1, 0),
        ("SET none w GET", 0, 1),
        ("GETEX k PERSIST", 1, 0),
        ("COPY k other", 1, 0),
        ("COPY none k", 0, 1),
        ("MOVE k 1", 0, 0),
        ("PFMERGE none p", 1, 1),
        ("BITFIELD k GET u8 0", 1, 0),
        ("BITFIELD k GET u8 0 SET u8 0 1", 0, 0),
        ("MEMORY USAGE k", 0, 0),
        ("TOUCH k none", 1, 1),
    ],
)
def test_only_the_reading_lookups_count(local, r, line, hits, misses):
    r("SET k v")
    r("PFADD p a")
    r(line)
    stats = [db.stats for db in local.keyspace.owned]
    assert (sum(each.hits for each in stats), sum(each.misses for each in stats)) == (hits, misses)
