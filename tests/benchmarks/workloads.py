"""Every command family, on small and large values.

In a command, `#` stands for a random number below the workload's `spread`, and `@` for its value.
"""

import hashlib
from dataclasses import dataclass

LARGE = 200_000
GET_SCRIPT = "return redis.call('GET', KEYS[1])"
LIMIT_SCRIPT = (
    "local n = redis.call('INCR', KEYS[1]) if n == 1 then redis.call('PEXPIRE', KEYS[1], ARGV[1])"
    " end return {n, redis.call('PTTL', KEYS[1])}"
)
JSON_SCRIPT = (
    "local job = cjson.decode(ARGV[1]) job.tries = job.tries + 1"
    " return redis.call('HSET', KEYS[1], 'job', cmsgpack.pack(job), 'json', cjson.encode(job))"
)
PENDING_SCRIPT = (
    "redis.call('XADD', KEYS[1], ARGV[1], 'job', 'x')"
    " redis.pcall('XGROUP', 'CREATE', KEYS[1], 'g', 0)"
    " return #redis.call('XREADGROUP', 'GROUP', 'g', 'me', 'STREAMS', KEYS[1], '>')"
)
SCRIPTS = (PENDING_SCRIPT, GET_SCRIPT, LIMIT_SCRIPT, JSON_SCRIPT)


@dataclass(frozen=True)
class Workload:
    name: str
    commands: str  # separated by semicolons; they share one number
    setup: str = ""  # run once for every number
    spread: int = 10_000
    value_size: int = 32
    subscribers: int = 0  # to `news`


def sha(script):
    return hashlib.sha1(script.encode()).hexdigest()


def _many(template, count):
    return " ".join(template.replace("%", str(number)) for number in range(count))


_STRING = "SET s:# @"
_HASH = "HSET h:# name ann visits 7 plan free"
_WIDE_HASH = f"HSET h:# {_many('field% value%', 50)}"
_SET = "SADD s:# red green blue"
_ZSET = f"ZADD z:# {_many('%.5 member%', 10)}"
_LIST = f"RPUSH l:# {_many('item%', 100)}"
_BIG_HASH = "HSET hash field:# @"
_BIG_SET = "SADD set member:#"
_BIG_ZSET = "ZADD zset #.25 member:#"
_DENSE_SKETCH = f"PFADD p:# {_many('user:#:%', 5000)}"
_WIDE_ZSET = f"ZADD z:# {_many('#%.5 member%', 1000)}"
_HUGE_ZSET = f"ZADD zset {_many('%#.5 member:#:%', 1000)}"
_PENDING = f"EVALSHA {sha(PENDING_SCRIPT)} 1 stream #-1"

WORKLOADS = [
    Workload("GET, 8 bytes", "GET s:#", _STRING, value_size=8),
    Workload("GET, 1 KB", "GET s:#", _STRING, value_size=1024),
    Workload("GET, 1 MB", "GET s:#", _STRING, spread=20, value_size=1 << 20),
    Workload("SET, 1 KB", "SET s:# @", _STRING, value_size=1024),
    Workload("SET, 1 MB", "SET s:# @", _STRING, spread=20, value_size=1 << 20),
    Workload("SET EX", "SET s:# @ EX 1000", _STRING),
    Workload("SET IFEQ", "SET s:# @ IFEQ @", _STRING),
    Workload("SET NX PX and DELEX IFEQ", "SET lock:# @ NX PX 30000; DELEX lock:# IFEQ @"),
    Workload("DIGEST", "DIGEST s:#", _STRING),
    Workload("SET and DEL", "SET s:# @; DEL s:#"),
    Workload("MGET, 10 keys", f"MGET {_many('s:#:%', 10)}", f"MSET {_many('s:#:% @', 10)}"),
    Workload("MSET, 10 keys", f"MSET {_many('s:#:% @', 10)}"),
    Workload("MSETEX, 10 keys", f"MSETEX 10 {_many('s:#:% @', 10)} EX 1000"),
    Workload("INCR", "INCR n:#"),
    Workload("INCREX", "INCREX n:# BYINT 1 UBOUND 1000000 EX 1000 ENX"),
    Workload("INCRBYFLOAT", "INCRBYFLOAT f:# 0.25"),
    Workload("INCRBYFLOAT, inexact", "INCRBYFLOAT f:# 19.99"),
    Workload("APPEND", "APPEND a:# @", spread=100),
    Workload("SETRANGE, 1 KB", "SETRANGE s:# 100 patch", _STRING, value_size=1024),
    Workload("EXPIRE and TTL", "EXPIRE s:# 1000; TTL s:#", _STRING),
    Workload("EXISTS", "EXISTS s:#", _STRING),
    Workload("SCAN, 100 keys", "SCAN # COUNT 100", _STRING),
    Workload("SETBIT and GETBIT", "SETBIT bits # 1; GETBIT bits #", spread=LARGE),
    Workload("BITCOUNT, 16 KB", "BITCOUNT s:#", _STRING, spread=100, value_size=16384),
    Workload("BITOP, 16 KB", "BITOP AND both s:# s:0", _STRING, spread=100, value_size=16384),
    Workload("BITPOS, 16 KB", "BITPOS b:# 1", "SETBIT b:# 131071 1", spread=100),
    Workload("BITFIELD", "BITFIELD b:# INCRBY u8 16 1 GET u4 0"),
    Workload("PFADD", "PFADD visitors user:#", spread=LARGE),
    Workload("PFADD, sparse", "PFADD p:# user:#", f"PFADD p:# {_many('user:#:%', 200)}", 1000),
    Workload("PFCOUNT, 2 keys", "PFCOUNT p:# p:0", _DENSE_SKETCH, 10),
    Workload("PFMERGE, 2 keys", "PFMERGE all p:# p:0", _DENSE_SKETCH, 10),
    Workload("LPUSH and RPOP, short", "LPUSH l:# @; RPOP l:#", "RPUSH l:# a b c"),
    Workload("LPUSH and RPOP, long", "LPUSH list @; RPOP list", "RPUSH list @", LARGE),
    Workload("LPUSH and BRPOP, 1 KB", "LPUSH queue @; BRPOP queue 1", value_size=1024),
    Workload("LRANGE, 100 items", "LRANGE l:# 0 99", _LIST, 1000),
    Workload("LINDEX, long", "LINDEX list #", "RPUSH list @", LARGE),
    Workload("LPUSH and LTRIM, 100 items", "LPUSH l:# @; LTRIM l:# 0 99", _LIST, 1000),
    Workload("LREM and RPUSH, 100 items", "LREM l:# 1 item50; RPUSH l:# item50", _LIST, 1000),
    Workload("HGET, 3 fields", "HGET h:# plan", _HASH),
    Workload("HSET, 3 fields", "HSET h:# visits #", _HASH),
    Workload("HINCRBY, 3 fields", "HINCRBY h:# visits 1", _HASH),
    Workload("HSETEX, 3 fields", "HSETEX h:# EX 1000 FIELDS 1 visits #", _HASH),
    Workload("HGET, 50 fields", "HGET h:# field37", _WIDE_HASH, 1000),
    Workload("HGETALL, 50 fields", "HGETALL h:#", _WIDE_HASH, 1000),
    Workload("HGET, large", "HGET hash field:#", _BIG_HASH, LARGE),
    Workload("HSET, large", _BIG_HASH, _BIG_HASH, LARGE),
    Workload("HSCAN, 100 fields", "HSCAN hash # COUNT 100", _BIG_HASH, LARGE),
    Workload("HEXPIRE, large", "HEXPIRE hash 1000 FIELDS 1 field:#", _BIG_HASH, LARGE),
    Workload("SADD and SREM, small", "SADD s:# pink; SREM s:# pink", _SET),
    Workload("SMEMBERS, small", "SMEMBERS s:#", _SET),
    Workload("SISMEMBER, large", "SISMEMBER set member:#", _BIG_SET, LARGE),
    Workload("SADD and SPOP, large", "SADD set other:#; SPOP set", _BIG_SET, LARGE),
    Workload("SINTER, 50 members", "SINTER s:# s:0", f"SADD s:# {_many('m%', 50)}", 1000),
    Workload("SDIFF, 1,000 members", "SDIFF s:# s:0", f"SADD s:# {_many('m% m#:%', 500)}", 10),
    Workload("ZADD, 10 members", "ZADD z:# # member3", _ZSET),
    Workload("ZRANGE, 10 members", "ZRANGE z:# 0 -1 WITHSCORES", _ZSET),
    Workload(
        "ZRANGE, 10 timestamps",
        "ZRANGE z:# 0 -1 WITHSCORES",
        f"ZADD z:# {_many('179876123%.123456 member%', 10)}",
    ),
    Workload("ZINCRBY, large", "ZINCRBY zset 1000 member:#", _BIG_ZSET, LARGE),
    Workload("ZSCORE, large", "ZSCORE zset member:#", _BIG_ZSET, LARGE),
    Workload("ZRANK, large", "ZRANK zset member:#", _BIG_ZSET, LARGE),
    Workload("ZRANGEBYSCORE, large", "ZRANGEBYSCORE zset # +inf LIMIT 0 10", _BIG_ZSET, LARGE),
    Workload("ZADD and ZPOPMIN, large", "ZADD zset # new:#; ZPOPMIN zset", _BIG_ZSET, LARGE),
    Workload("ZREVRANGE, 10 of a million", "ZREVRANGE zset 1#00 1#09 WITHSCORES", _HUGE_ZSET, 1000),
    Workload("ZADD and ZREMRANGEBYSCORE", "ZADD z:# -1 old; ZREMRANGEBYSCORE z:# -inf 0", _ZSET),
    Workload("ZUNIONSTORE, 1,000 members", "ZUNIONSTORE out 2 z:# z:0", _WIDE_ZSET, 10),
    Workload("ZINTERSTORE, 1,000 members", "ZINTERSTORE out 2 z:# z:0", _WIDE_ZSET, 10),
    Workload("GEOADD", "GEOADD map 13.# 52.# place:#"),
    Workload(
        "GEOSEARCH",
        "GEOSEARCH map FROMLONLAT 13.# 52.# BYRADIUS 200 m",
        "GEOADD map 13.# 52.# place:#",
    ),
    Workload("SORT, 100 items", "SORT l:# ALPHA LIMIT 0 10", _LIST, 1000),
    Workload("DUMP, 50 fields", "DUMP h:#", _WIDE_HASH, 1000),
    Workload("XADD", "XADD stream MAXLEN ~ 10000 * event done job #"),
    Workload("XRANGE, 10 entries", "XRANGE stream #-0 + COUNT 10", "XADD stream #-1 a b c @"),
    Workload(
        "XADD and XREADGROUP",
        "XADD stream * job #; XREADGROUP GROUP g0 me COUNT 1 STREAMS stream >",
        "XGROUP CREATE stream g# $ MKSTREAM",
        spread=1,
    ),
    Workload(
        "XCLAIM and XACK",
        "XCLAIM stream g me 0 #-1 FORCE JUSTID; XACK stream g #-1",
        _PENDING,
    ),
    Workload(
        "XAUTOCLAIM, 10 entries",
        "XAUTOCLAIM stream g other 0 #-0 COUNT 10",
        _PENDING,
    ),
    Workload("XPENDING, 10 entries", "XPENDING stream g #-0 + 10", _PENDING),
    Workload("MULTI, INCR, EXPIRE, EXEC", "MULTI; INCR n:#; EXPIRE n:# 1000; EXEC"),
    Workload("EVALSHA, one GET", f"EVALSHA {sha(GET_SCRIPT)} 1 s:#", _STRING),
    Workload("EVALSHA, rate limiter", f"EVALSHA {sha(LIMIT_SCRIPT)} 1 n:# 60000"),
    Workload(
        "EVALSHA, cjson and cmsgpack",
        f'EVALSHA {sha(JSON_SCRIPT)} 1 j:# {{"id":#,"tries":0,"args":["a","b",1.5]}}',
    ),
    Workload("PUBLISH, no subscriber", "PUBLISH news @"),
    Workload("PUBLISH, 4 subscribers", "PUBLISH news @", subscribers=4),
    Workload("SUBSCRIBE and UNSUBSCRIBE", "SUBSCRIBE result:#; UNSUBSCRIBE result:#"),
]

# Slow by design, so it stays out of the families' mean.
MOVE_ACROSS_WORKERS = Workload("SET and MOVE across workers", "SET m:# @; MOVE m:# 1", spread=10**9)
WAYS_IN = Workload("GET and SET", "SET s:# @; GET s:#", _STRING)
