import random
import shutil
import subprocess

import pytest
import redis

from shardkv.protocol.glob import matches

CASES = [
    (b"*", b"", True),
    (b"**", b"", False),
    (b"", b"", True),
    (b"", b"a", False),
    (b"a**", b"a", True),
    (b"h?llo", b"hello", True),
    (b"h?llo", b"hllo", False),
    (b"*a*b", b"xaxbxb", True),
    (b"*a*b", b"xaxbx", False),
    (b"A", b"a", False),
    (b"[^e]", b"e", False),
    (b"[!e]", b"e", True),
    (b"[c-a]", b"b", True),
    (b"[]", b"]", False),
    (b"[^]", b"x", True),
    (b"[ab", b"b", True),
    (b"[", b"[", False),
    (b"[^", b"x", True),
    (b"[a-]", b"^", True),
    (b"[a-]", b"-", False),
    (b"[a-", b"-", True),
    (rb"[\]]", b"]", True),
    (rb"\*", b"*", True),
    (rb"\*", b"a", False),
    (b"a\\", b"a\\", True),
    (b"a\0*", b"a\0b", True),
    (b"[\x80-\xff]", b"\xc3", True),
]


@pytest.mark.parametrize(("pattern", "text", "expected"), CASES)
def test_matches(pattern, text, expected):
    assert matches(pattern, text) is expected


def test_folds_ascii_case_when_asked():
    assert matches(b"MAX[L-N]e*[Y]", b"maxmemory", True)
    assert not matches(b"\xc3", b"\xe3", True)


@pytest.mark.timeout(20)
def test_many_stars_take_neither_exponential_time_nor_stack():
    assert not matches(b"a*" * 50_000 + b"b", b"a" * 100_000)


@pytest.fixture
def real_redis(tmp_path_factory):
    if shutil.which("redis-server") is None:
        pytest.skip("redis-server is not installed")
    directory = tmp_path_factory.mktemp("glob")
    command = ["redis-server", "--port", "0", "--unixsocket", "socket", "--save", ""]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as server:
        try:
            assert any(b"ready to accept" in line.lower() for line in server.stdout)
            with redis.Redis(unix_socket_path=str(directory / "socket"), protocol=2) as client:
                yield client
        finally:
            server.kill()


def test_agrees_with_keys_in_real_redis(real_redis):
    rng = random.Random(2)

    def word(alphabet, longest):
        return bytes(rng.choices(alphabet, k=rng.randint(0, longest)))

    keys = {word(b"aabbc-]^\\*[", 4) for _ in range(200)} | {text for _, text, _ in CASES}
    keys.remove(b"\xc3")  # where it sorts in a range depends on Redis's platform
    real_redis.mset(dict.fromkeys(keys, 1))
    patterns = [word(b"abc**?[[]]^-\\", 7) for _ in range(1500)]
    for pattern in patterns + [pattern for pattern, _, _ in CASES]:
        ours = {key for key in keys if matches(pattern, key)}
        assert ours == set(real_redis.keys(pattern)), pattern


def test_more_than_a_thousand_separate_stars_match_nothing():
    assert matches(b"**?" * 1000 + b"*", b"a" * 2000)
    assert not matches(b"*?" * 1001, b"a" * 2000)
