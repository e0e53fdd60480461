"""What the manifest records of the past, and what that puts within reach."""

from dataclasses import replace

from shardkv_supervisor.persistence.manifest import Manifest, ShardFiles
from shardkv_supervisor.persistence.succession import succeed
from shardkv_supervisor.persistence.timeline import Reach, Timeline


def commit(old, now, keeps=True, **changes):
    new = succeed(old, replace(old, **changes), now, lambda _: keeps, lambda _: ("log-1.aof", 7))
    assert Manifest.decode(new.encode()).segments() == new.segments()
    assert Manifest.decode(new.encode()).timeline == new.timeline
    return new


def files(generation, since=0):
    return ShardFiles(f"base-{generation}.rdb", [f"log-{generation}.aof"], since=since)


def started():
    return commit(Manifest([], []), 100, placement=[0, 1], shards=[files(1), files(1)])


def rewritten(old, shard, generation, since, keeps=True):
    shards = old.with_shard(shard, lambda _: files(generation, since)).shards
    return commit(old, since + 5, keeps, shards=shards)


def reach(manifest, now=999):
    return Reach(manifest.timeline, manifest.segments(), manifest.placement, now)


def test_a_rewrite_ends_the_reach_of_its_own_shard_unless_history_is_kept():
    assert reach(rewritten(started(), 0, 2, 200)).of_db(0) == [(100, 1000)]
    dropped = rewritten(started(), 0, 2, 200, keeps=False)
    assert [reach(dropped).of_db(db) for db in (0, 1)] == [[(200, 1000)], [(100, 1000)]]


def test_a_db_that_has_moved_needs_each_shard_only_for_its_stay():
    moved = commit(rewritten(started(), 1, 2, 150, keeps=False), 200, placement=[1, 1])
    assert reach(moved).of_db(0) == [(100, 1000)]
    assert [reach(moved).shards_from(0, time)[0] for time in (199, 200)] == [0, 1]
    assert reach(rewritten(moved, 0, 3, 300, keeps=False)).of_db(0) == [(200, 1000)]


def test_a_shard_that_is_dropped_and_added_again_keeps_its_history():
    moved = commit(started(), 200, placement=[0, 0])
    dropped = commit(moved, 300, shards=moved.shards[:1])
    added = commit(dropped, 400, shards=[*dropped.shards, files(2)])
    assert reach(added).of_db(1) == [(100, 1000)]
    assert reach(added).segment_at(1, 150).logs == ["log-1.aof"]


def test_a_db_that_changes_hands_begins_anew_even_if_the_clock_was_set_back():
    taken = commit(rewritten(started(), 1, 2, 500), 300, tenants={"shop": {"dbs": [1]}})
    assert reach(taken).of_db(1) == reach(taken).of_all([1]) == [(500, 1000)]
    assert reach(commit(taken, 600, tenants={})).of_db(1) == [(600, 1000)]
    assert reach(taken).of_db(0) == [(100, 1000)]


def test_a_retired_db_that_goes_to_the_host_begins_anew():
    retired = commit(
        commit(started(), 200, tenants={"shop": {"dbs": [1]}}), 300, tenants={}, retired=[1]
    )
    assert reach(commit(retired, 400, retired=[])).of_db(1) == [(400, 1000)]


def test_a_tenant_reaches_back_past_the_dbs_that_it_has_gained():
    made = commit(started(), 200, tenants={"shop": {"dbs": [1]}})
    grown = reach(commit(made, 300, tenants={"shop": {"dbs": [1, 2]}}, placement=[0, 1, 1]))
    assert [grown.of_all([1, 2]), grown.of_db(2)] == [[(200, 1000)], [(300, 1000)]]
    assert [grown.existing({1, 2}, time) for time in (299, 300)] == [{1}, {1, 2}]


def test_a_tenants_libraries_are_known_back_to_a_bound_that_is_its_own():
    def libraries_at(name, time):
        return manifest.timeline.libraries_at(name, time, manifest.tenant_functions[name])

    manifest = commit(started(), 110, tenants={"shop": {"dbs": [0]}, "blog": {"dbs": [1]}})
    for time in range(200, 400):
        libraries = {"shop": {"lib": str(time)}, "blog": {"lib": "same"}}
        manifest = commit(manifest, time, tenant_functions=libraries)
    assert [libraries_at("shop", time) for time in (250, 300)] == [None, {"lib": "300"}]
    assert [libraries_at("blog", time) for time in (199, 200)] == [{}, {"lib": "same"}]
    assert len(manifest.timeline.revisions) < 132
    assert not commit(manifest, 500, tenants={}, tenant_functions={}).timeline.revisions


def test_times_that_were_not_logged_are_out_of_reach():
    timeline = Timeline().with_logging(200, False, []).with_logging(300, True, [1])
    assert reach(replace(started(), timeline=timeline)).of_db(1) == []
    later = reach(replace(started(), timeline=timeline.with_logging(400, True, [])))
    assert [later.of_db(0), later.of_db(1)] == [[(100, 201), (300, 1000)], [(400, 1000)]]


def test_the_record_goes_with_the_files_that_need_it():
    busy = commit(started(), 200, placement=[1, 1], tenants={"shop": {"dbs": [1]}})
    assert rewritten(rewritten(busy, 0, 2, 300, False), 1, 2, 300, False).timeline == Timeline()
