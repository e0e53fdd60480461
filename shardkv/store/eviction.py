"""Chooses which keys to evict, by each db's policy.

As in Redis, the choice is approximate: a few keys are sampled at a time, and the best candidates
are kept in a small pool. engine/memory_limits.py decides when to evict.
"""

from collections import deque
from typing import Final, final

from librt.random import randrange
from mypy_extensions import i64, mypyc_attr

from shardkv.config.settings import Settings
from shardkv.protocol.compare import equal_at
from shardkv.store.database import Database
from shardkv.store.keyspace import Keyspace, SizeObserver
from shardkv.store.prefetch import AHEAD, prefetch_buckets
from shardkv.store.value import NEVER

_NO_EVICTION: Final = 0
_LRU: Final = 1
_LFU: Final = 2
_RANDOM: Final = 3
_TTL: Final = 4
_ORDERS: Final = {
    "noeviction": _NO_EVICTION,
    "lru": _LRU,
    "lrm": _LRU,  # Only the access clock differs.
    "lfu": _LFU,
    "random": _RANDOM,
    "ttl": _TTL,
}

_POOL_SIZE: Final = 16
_MOST_BUCKETS: Final = 64  # At most this many are visited for one eviction.
# If fewer than one key in this many has a deadline, a volatile policy finds them through the
# deadline index.
_SPARSE: Final = 16
_NO_CANDIDATE: Final = -1
_MOST_CONTENDERS: Final = 8  # Dbs that are sampled for one eviction under the server's limit.


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _Candidate:
    def __init__(self, key: bytes, rank: i64, stamp: i64) -> None:
        self.key: Final = key
        self.rank = rank  # The candidate with the highest rank is evicted first.
        self.stamp = stamp  # Its access clock or deadline when it was ranked.


@final
class Evictor:
    """One db's policy, and a pool of the best candidates seen so far."""

    def __init__(self, db: Database) -> None:
        self.db: Final = db
        self.order: i64 = _NO_EVICTION
        self._timed_only = False
        self._samples: i64 = 0
        self._pool: list[_Candidate] = []  # In order of rising rank.
        self._hand: i64 = 0
        # The fields below are maintained by `Eviction`.
        self.evictable: i64 = 0  # The db's footprint if it has a key to give up, and otherwise 0.
        self.is_candidate = False  # It is among the contenders, or is waiting to be.
        self.counted: i64 = 0  # The db's footprint, as its budget has it.
        self.budget: Budget | None = None
        self.policy = ""

    def configure(self, settings: Settings, policy: str) -> None:
        db = self.db
        self.policy = policy
        self.order = _ORDERS[policy.rpartition("-")[2]]
        self._timed_only = policy.startswith("volatile")
        # Sampling a whole bucket costs little more than one key, so take twice Redis's samples.
        self._samples = 1 if self.order == _RANDOM else 2 * settings.maxmemory_samples
        self._pool.clear()
        db.access.by_frequency = self.order == _LFU
        db.access.by_writes = policy.endswith("lrm")
        db.access.log_factor = settings.lfu_log_factor
        db.access.decay_minutes = settings.lfu_decay_time

    def can_evict(self) -> bool:
        table = self.db.table
        eligible = table.deadline_count if self._timed_only else table.count
        return self.order != _NO_EVICTION and eligible > 0 and not self.db.keeps_keys

    def nominate(self) -> i64:
        """Sample a few more keys, and return the rank of the best candidate."""
        table = self.db.table
        deadlines = table.deadlines
        sparse = self._timed_only and table.deadline_count * _SPARSE < table.count
        seen: i64 = 0
        for _bucket in range(min(table.bucket_count(), i64(_MOST_BUCKETS))):
            if sparse and deadlines is not None:
                index = deadlines.any_due(NEVER)
            else:
                # Visiting buckets in turn misses no key for long, as random choice would.
                index = self._hand = (self._hand + 1) % table.bucket_count()
                if index & (AHEAD - 1) == 0:
                    prefetch_buckets(table, index)
            if index >= 0:
                seen += self._inspect(index, sparse)
            if seen >= self._samples:
                break
        return self._pool[-1].rank if self._pool else i64(_NO_CANDIDATE)

    def evict_nominee(self) -> i64:
        """Evict the best candidate that is unused since it was ranked. Returns the bytes freed."""
        table = self.db.table
        while self._pool:
            candidate = self._pool.pop()
            if table.find(candidate.key) and self._eligible() and self._stamp() == candidate.stamp:
                before = table.footprint()
                self.db.evict(candidate.key)
                return before - table.footprint()
        return 0

    def _inspect(self, index: i64, correct_index: bool) -> i64:
        """Offer a bucket's keys to the pool, and count those that were eligible."""
        table = self.db.table
        seen: i64 = 0
        earliest: i64 = NEVER
        pool = self._pool
        table.enter(index)
        while table.advance():
            if correct_index:
                earliest = min(earliest, table.next_deadline())
            if self._eligible():
                seen += 1
                stamp = self._stamp()
                rank = self._rank(stamp)
                if len(pool) < _POOL_SIZE or self._goes_before(rank, pool[0]):
                    self._admit(_Candidate(table.key(), rank, stamp))
        if correct_index and table.deadlines is not None:
            # Otherwise the index would keep leading to buckets with no deadlines left.
            table.deadlines.assign(index, earliest)
        return seen

    def _admit(self, candidate: _Candidate) -> None:
        pool = self._pool
        place: i64 = 0
        for other in pool:
            # Keys often share a prefix, and `equal_at` compares from the end.
            is_alike = other.stamp == candidate.stamp and len(other.key) == len(candidate.key)
            if is_alike and equal_at(other.key, 0, candidate.key):
                return
            if self._goes_before(candidate.rank, other):
                place += 1
        pool.insert(place, candidate)
        if len(pool) > _POOL_SIZE:
            pool.pop(0)

    def _goes_before(self, rank: i64, seen_earlier: _Candidate) -> bool:
        # This breaks ties. A bucket lists its newest key first, so `seen_earlier` is the newer. LRU
        # keeps the older key, which has survived longer. LFU evicts the older key, which has had
        # more time to be used and was not.
        return rank > seen_earlier.rank or (rank == seen_earlier.rank and self.order == _LFU)

    def _eligible(self) -> bool:
        return not self._timed_only or self.db.table.deadline() != 0

    def _stamp(self) -> i64:
        return self.db.table.deadline() if self.order == _TTL else self.db.table.clock()

    def _rank(self, stamp: i64) -> i64:
        if self.order == _LRU:
            return self.db.access.idle_seconds(stamp)
        if self.order == _LFU:
            return 255 - self.db.access.frequency(stamp)
        return NEVER - stamp if self.order == _TTL else randrange(1 << 30)


@final
class Budget:
    """A memory limit over one of the host's dbs, or over a tenant's dbs and code.

    Its sums hold as of the last `Keyspace.recount`.
    """

    def __init__(self, limit: int) -> None:
        self.limit: i64 = min(limit, NEVER)
        self.code: i64 = 0
        self.data: i64 = 0
        self.evictable: i64 = 0
        self.evictors: list[Evictor] = []
        self.is_listed_as_over = False

    def excess(self) -> i64:
        return self.data + self.code - self.limit

    def must_evict(self) -> bool:
        return self.excess() > 0 and self.evictable > 0

    def is_full(self) -> bool:
        return self.excess() > 0 and self.evictable == 0

    def choose(self) -> Evictor | None:
        """The db with the best nominee."""
        chosen: Evictor | None = None
        best: i64 = _NO_CANDIDATE - 1
        for evictor in self.evictors:
            if evictor.evictable:
                rank = evictor.nominate()
                if rank > best:
                    chosen, best = evictor, rank
        return chosen


@final
class Eviction(SizeObserver):
    """The evictors of the dbs that one process owns. Nothing that runs often walks them all."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.limit: i64 = 0  # The server's `maxmemory`.
        self.limits_changed = False  # The limits have changed, and no eviction has run since.
        self.scheduled = False  # A timer is set for the next slice of eviction.
        self.last_request: i64 = 0  # When another worker was last asked to evict.
        self.by_index = [None if db is None else Evictor(db) for db in keyspace.by_index]
        self.has_limits = False  # Once true it stays true, which only costs a few checks.
        self._keyspace = keyspace
        self._evictable: i64 = 0
        # Removal from these is lazy: an evictor that no longer belongs is dropped when reached. The
        # contenders are the few dbs that are sampled for `maxmemory`; the others wait.
        self._over_limit: deque[Budget] = deque()
        self._contenders: list[Evictor] = []
        self._waiting: list[Evictor] = []
        # The largest of the contenders and of the dbs that have changed since `choose`.
        self._largest: Evictor | None = None
        keyspace.size_observer = self

    def set_limit(self, limit: int) -> None:
        self.limit = min(limit, NEVER)
        self.has_limits |= limit > 0

    def follow_keyspace(self, dbs: list[int]) -> None:
        """Take in those of these dbs that the keyspace has added."""
        by_index = self._keyspace.by_index
        while len(self.by_index) < len(by_index):
            self.by_index.append(None)
        for index in dbs:
            db = by_index[index]
            if db is not None and self.by_index[index] is None:
                self.by_index[index] = Evictor(db)

    def forget(self, db: Database) -> None:
        """The keyspace has detached it, and so counts it as empty."""
        evictor = self.evictor_of(db)
        self.recounted(db)
        if evictor.budget is not None:
            evictor.budget.evictors.remove(evictor)
        self.by_index[db.index] = None

    def configure(
        self, db: Database, settings: Settings, policy: str, budget: Budget | None
    ) -> None:
        """Give a db its policy and its budget."""
        evictor = self.evictor_of(db)
        old = evictor.budget
        if old is not None and old is not budget:
            old.evictors.remove(evictor)
            old.data -= evictor.counted
            old.evictable -= evictor.evictable
        if budget is not None and budget is not old:
            budget.evictors.append(evictor)
            budget.data += evictor.counted
            budget.evictable += evictor.evictable
            self.has_limits = True
        evictor.budget = budget
        evictor.configure(settings, policy)
        self.limits_changed = True
        self.recounted(db)

    def recounted(self, db: Database) -> None:
        evictor = self.evictor_of(db)
        evictable = db.counted if evictor.can_evict() else i64(0)
        self._evictable += evictable - evictor.evictable
        budget = evictor.budget
        if budget is not None:
            budget.data += db.counted - evictor.counted
            budget.evictable += evictable - evictor.evictable
            self.review(budget)
        evictor.counted = db.counted
        evictor.evictable = evictable
        if not evictable:
            return
        if not evictor.is_candidate:
            evictor.is_candidate = True
            self._waiting.append(evictor)
        if self._largest is None or evictable > self._largest.evictable:
            self._largest = evictor

    def evictor_of(self, db: Database) -> Evictor:
        evictor = self.by_index[db.index]
        assert evictor is not None
        return evictor

    def review(self, budget: Budget) -> None:
        if not budget.is_listed_as_over and budget.must_evict():
            budget.is_listed_as_over = True
            self._over_limit.append(budget)

    def budget_of(self, db: int) -> Budget | None:
        """With its sums up to date. None also for another worker's db."""
        evictor = self.by_index[db]
        if evictor is None or evictor.budget is None:
            return None
        self._keyspace.recount()
        return evictor.budget

    def evictable(self) -> i64:
        """The total footprint of the dbs that have a key which their policy may evict."""
        self._keyspace.recount()
        return self._evictable

    def fixed_beside(self, db: Database) -> i64:
        """The total footprint of the other dbs that have no key which may be evicted."""
        keyspace = self._keyspace
        fixed = keyspace.footprint() - keyspace.overhead() - self._evictable
        evictor = self.by_index[db.index]
        return fixed if evictor is None or evictor.evictable else fixed - db.counted

    def next_over_limit(self) -> Budget | None:
        """A budget that is exceeded and can evict. Such budgets take turns."""
        self._keyspace.recount()
        while self._over_limit:
            budget = self._over_limit.popleft()
            if budget.must_evict():
                self._over_limit.append(budget)
                return budget
            budget.is_listed_as_over = False
        return None

    def choose(self) -> Evictor | None:
        """The db with the best nominee among the largest db and a few contenders.

        Ranks compare only within one kind of policy, so the largest db sets the kind. If other
        dbs are waiting, the contender with the worst nominee makes way for one of them.
        """
        self._keyspace.recount()
        self._fill_contenders()
        largest = self._largest
        for evictor in self._contenders:
            if largest is None or evictor.evictable > largest.evictable:
                largest = evictor
        self._largest = largest
        if largest is None or not largest.evictable:
            return None
        chosen = largest
        best = largest.nominate()
        loser: Evictor | None = None
        worst: i64 = NEVER
        for evictor in self._contenders:
            if evictor is not largest:
                rank = evictor.nominate() if evictor.order == largest.order else i64(_NO_CANDIDATE)
                if rank > best:
                    chosen, best = evictor, rank
                if rank < worst:
                    loser, worst = evictor, rank
        if loser is not None and self._waiting:
            self._contenders.remove(loser)
            self._waiting.append(loser)
        return chosen

    def _fill_contenders(self) -> None:
        """Drop the contenders that cannot evict, and fill their places with waiting dbs."""
        contenders = self._contenders
        at: i64 = 0
        while at < len(contenders) or (at < _MOST_CONTENDERS and len(self._waiting) > 0):
            if at == len(contenders):
                contenders.append(self._draw_waiting())
            if contenders[at].evictable:
                at += 1
            else:
                contenders.pop(at).is_candidate = False

    def _draw_waiting(self) -> Evictor:
        """Pick one at random, since dbs that joined together tend to have keys of one age."""
        waiting = self._waiting
        at = randrange(len(waiting))
        waiting[at], waiting[-1] = waiting[-1], waiting[at]
        return waiting.pop()
