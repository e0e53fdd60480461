from pathlib import Path

import pytest

from shardkv.commands.admin.reference import with_commands
from shardkv.commands.admin.syntax import Argument, parse_syntax
from shardkv.engine.registry import ALL_COMMANDS

pytestmark = pytest.mark.usefixtures("local")  # it loads the declarations


def fewest_words(argument):
    if argument.optional:
        return 0
    parts = [fewest_words(part) for part in argument.parts]
    own = {"string": 1, "pure-token": 0, "block": sum(parts), "oneof": min(parts, default=0)}
    return bool(argument.token) + own[argument.kind]


def test_repeats_tokens_and_choices():
    assert parse_syntax("key [key ...] [GET pattern [GET pattern ...]]") == [
        Argument("string", "key", multiple=True),
        Argument("string", "pattern", "GET", optional=True, multiple=True, token_repeats=True),
    ]
    (choice,) = parse_syntax("[BY <A | b>]")
    assert (choice.kind, choice.token, choice.optional) == ("oneof", "BY", True)
    assert [part.kind for part in choice.parts] == ["pure-token", "string"]


@pytest.mark.parametrize("syntax", ["[a", "a]", "<a]"])
def test_unmatched_brackets_are_refused(syntax):
    with pytest.raises(ValueError, match="unmatched"):
        parse_syntax(syntax)


def test_every_syntax_line_agrees_with_its_arity():
    def fewest(command):
        return 1 + command.name.count(b"|") + sum(map(fewest_words, parse_syntax(command.syntax)))

    declared = [command for command in ALL_COMMANDS if command.syntax]
    assert [c.name for c in declared if not c.accepts([b""] * (fewest(c) - 1))] == []


def test_the_table_of_commands_is_current():
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    assert page == with_commands(page), (
        "run: uv run python -m shardkv.commands.admin.reference docs/compatibility.md"
    )
