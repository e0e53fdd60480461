import random
import shutil
import subprocess

import pytest

from shardkv.formats.aof.batches import (
    BatchReader,
    batch_header,
    header_of_pieces,
    read_runs,
    read_stamp,
)
from shardkv.formats.aof.redis_manifest import manifest_files
from shardkv.formats.aof.writer import CommandWriter
from shardkv.formats.errors import FormatError
from shardkv.formats.source import source_of
from shardkv.persistence.replay import Replayer
from shardkv.protocol.parser import RequestParser
from shardkv.store.snapshot import Snapshot
from support.datasets import dataset, populate
from support.local import LocalServer
from support.resp import encode

BATCHES = [(encode("SET", "a", "1"), b""), (b"", b"keep 7"), (encode("DEL", "a"), b"part 8 of 2")]
STAMPS = [(1, 1_800_000_000_000), (0, 0), (2, 1_800_000_000_001)]
FRAMED = [
    header_of_pieces([body], note, *stamp) + body
    for (body, note), stamp in zip(BATCHES, STAMPS, strict=True)
]
LOG = b"".join(FRAMED)


def read_all(log):
    reader = BatchReader(source_of(log))
    return [(body, reader.annotation) for body in iter(reader.next, None)], reader


def base_of(server):
    return b"".join(iter(CommandWriter(Snapshot(server.keyspace.owned)).step, None))


@pytest.mark.parametrize("padding", [0, 3, 5000])
def test_a_log_cut_anywhere_gives_its_whole_batches(padding):
    ends = [len(b"".join(FRAMED[:count])) for count in range(len(FRAMED) + 1)]
    for cut in range(len(LOG) + 1):
        batches, reader = read_all(LOG[:cut] + bytes(padding))
        sound = max(end for end in ends if end <= cut)
        assert batches == BATCHES[: ends.index(sound)]
        assert (reader.sound_size, reader.torn) == (sound, cut + padding > sound)


def test_no_changed_byte_passes_for_a_torn_tail():
    for at in range(len(LOG) - 1):
        for byte in {0, 10, 13, 32, 57, LOG[at] ^ 1} - {LOG[at]}:
            with pytest.raises(FormatError, match=r"(corrupt|checksum mismatch).* at byte \d+"):
                read_all(LOG[:at] + bytes([byte]) + LOG[at + 1 :])


def test_stamps_are_read_back_and_later_fields_are_ignored():
    reader = BatchReader(source_of(LOG))
    assert [read_stamp(reader.stamp) for _ in iter(reader.next, None)] == STAMPS
    assert read_stamp(b"7,8,9") == (7, 8)


def test_padding_in_the_middle_is_damage():
    with pytest.raises(FormatError, match=f"at byte {len(FRAMED[0])}"):
        read_all(FRAMED[0] + bytes(5000) + FRAMED[2])


def test_small_batches_come_together_unless_they_have_a_note():
    log = FRAMED[0] * 3 + FRAMED[2] + FRAMED[0] * 1000
    first, noted, *rest = read_runs(BatchReader(source_of(log)))
    assert (first.start, first.annotation, first.bodies) == (0, b"", [BATCHES[0][0]] * 3)
    assert (noted.start, (*noted.bodies, noted.annotation)) == (3 * len(FRAMED[0]), BATCHES[2])
    assert [run.is_last for run in rest] == [False, False, True]
    assert sum(len(run.bodies) for run in rest) == 1000


def test_the_batches_before_damage_are_given_first():
    runs = read_runs(BatchReader(source_of(FRAMED[0] * 2 + b"!" + FRAMED[0])))
    sound = next(runs)
    assert (len(sound.bodies), sound.is_last) == (2, False)
    with pytest.raises(FormatError, match="corrupt batch header"):
        next(runs)


@pytest.mark.parametrize("annotation", [b"two\nlines", b"x" * 1000, b"=1,2"])
def test_a_note_must_fit_its_line(annotation):
    with pytest.raises(ValueError, match="note"):
        batch_header(b"", annotation)


def test_a_base_of_commands_gives_the_same_data(local, r):
    populate(r, random.Random(1))
    r("SET", "long", random.Random(1).randbytes(700_000), "EX", 100)
    twin = LocalServer()
    twin.keyspace.execution.set_loading(True)
    replayer = Replayer(twin.context)
    for body, _ in read_all(base_of(local))[0]:
        replayer.run(body)
        assert not replayer.incomplete
    assert dataset(twin.client()) == dataset(r)


def test_a_base_has_64_items_a_command(local, r):
    r("HSET", "h", *range(2 * 150))
    parser = RequestParser()
    parser.feed(b"".join(body for body, _ in read_all(base_of(local))[0]))
    assert [len(parser.args) for _ in iter(parser.next, False)] == [1, 129, 129, 45]


def test_redis_takes_our_log(make_server, local, r):
    server = make_server("--appendonly", "yes", real=True)
    local.keyspace.execution.now = 1000  # Redis's XCLAIM takes no delivery time from the future
    populate(r, random.Random(2))
    path = server.directory / "appendonly.aof"
    path.write_bytes(
        base_of(local) + FRAMED[0] + header_of_pieces([], b"n" * 900, 1 << 62, 1 << 62) + FRAMED[2]
    )
    if checker := shutil.which("redis-check-aof"):
        subprocess.run([checker, path], check=True, capture_output=True)
    assert dataset(server.start().wire()) == dataset(r)


def test_a_manifest_gives_the_base_and_then_the_logs():
    text = (
        b"# a comment\nfile a.1.incr.aof seq 1 type i\nfile old.rdb seq 1 type h\n"
        b'file "my base.rdb" seq 2 type b\nfile a.2.incr.aof seq 2 type i startoffset 5\n'
    )
    assert manifest_files(text) == ["my base.rdb", "a.1.incr.aof", "a.2.incr.aof"]


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"file a seq 1 type\n",
        b"file a seq 1 type x\n",
        b'file "a seq 1 type i\n',
        b"file ../a seq 1 type i\n",
        b"file a seq 1 type b\nfile b seq 2 type b\n",
        b"file a seq 1 type i\nfile a seq 2 type i\n",
    ],
)
def test_a_bad_manifest_is_refused(text):
    with pytest.raises(FormatError, match="corrupt"):
        manifest_files(text)
