import pytest

from shardkv.engine.registry import commands_by_word, load_commands, look_up
from shardkv.protocol.errors import ReplyError


@pytest.fixture(autouse=True)
def _declared():
    load_commands()


def test_names_that_share_a_slot_of_the_cache_keep_their_own_commands():
    table = commands_by_word({})
    for name in [*table, *table]:
        assert look_up(table, name, []) is table[name]
        assert look_up(table, name.title(), []) is table[name]


def test_a_name_that_was_found_in_one_table_may_be_missing_from_another():
    assert look_up(commands_by_word({}), b"GET", []).name == b"get"
    with pytest.raises(ReplyError, match="unknown command"):
        look_up(commands_by_word({"get": ""}), b"GET", [])
