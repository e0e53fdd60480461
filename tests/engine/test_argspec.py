import pytest

from shardkv.engine.registry import ALL_COMMANDS, COMMANDS, load_commands
from shardkv.engine.scripts.script_cache import names_other_dbs

load_commands()


@pytest.mark.parametrize(
    ("line", "positions", "named"),
    [
        ("select 3", [1], [3]),
        ("select 16", [1], []),
        ("swapdb 1 x", [1, 2], [1]),
        ("move 1 2", [2], [2]),
        ("copy db 1", [], []),
        ("copy a db replace db", [], []),
        ("copy a b db 4 replace DB 5", [4, 7], [4, 5]),
        ("get 1", [], []),
    ],
)
def test_db_arguments_are_found_by_the_declaration(line, positions, named):
    name, *args = line.encode().split()
    assert COMMANDS[name].dbs.locate(args) == positions
    assert COMMANDS[name].dbs.numbers(args, 16) == named


def test_only_commands_that_can_use_another_workers_db_have_a_reach():
    reaching = {command.name.removesuffix(b"_ro") for command in ALL_COMMANDS if command.reach}
    assert reaching == set(b"move copy swapdb flushall exec eval evalsha fcall".split())


@pytest.mark.parametrize(
    ("code", "crosses"),
    [
        (b"redis.call('SELECT', 1)", True),
        (b'redis.call("flushall")', True),
        (b"redis.call([[swapdb]], 0, 1)", True),
        (b"redis.call('move', 'k', 1)", True),
        (b"redis.call('copy', 'a', 'b', 'DB', 1)", True),
        (b"redis.call('copy', 'a', 'b')", False),
        (b"redis.call('hget', 'db', 'sync')", False),
        (b"return select(2, 'a', 'b')", False),
    ],
)
def test_a_script_looks_as_if_it_crosses_dbs_by_the_commands_that_it_quotes(code, crosses):
    assert names_other_dbs(code) == crosses
