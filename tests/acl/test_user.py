import random

import pytest

from shardkv.acl.denials import Denial, DenialLog
from shardkv.acl.errors import RuleError
from shardkv.acl.user import User
from shardkv.acl.user_file import parse_users
from shardkv.engine.access.users import command_catalog
from shardkv.engine.registry import load_commands


@pytest.fixture(scope="module")
def catalog():
    load_commands()
    return command_catalog()


@pytest.mark.parametrize(
    ("given", "described"),
    [
        (b"", b"resetchannels -@all"),
        (b"allkeys allchannels allcommands -GET", b"~* &* +@all -get"),
        (b"%R~a %W~a %W~b &c", b"~a %W~b resetchannels &c -@all"),
        (b"+acl|list +get +acl", b"resetchannels -@all +get +acl"),
        (b"+select|0 -select", b"resetchannels -@all -select"),
        (b"db=3 DB=2,1,1", b"resetchannels db=1,2 -@all"),
        (b"+@all -@array -delex", b"resetchannels +@all -@array -delex"),
        (b"+@json +json.get -FT.SEARCH", b"resetchannels -@all +@json +json.get -ft.search"),
        (b"+client|capa", b"resetchannels -@all +client|capa"),
        (b"db=1 alldbs", b"resetchannels -@all"),
        (b"resetdbs (db=1 +get)", b"resetchannels resetdbs -@all (resetchannels db=1 -@all +get)"),
        (b"on >p db=1 (+get) reset", b"resetchannels -@all"),
    ],
)
def test_rules_are_described_in_short(catalog, given, described):
    assert b" ".join(User(catalog, given.split()).rules()) == b"off sanitize-payload " + described


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        (b"+nosuch", b"Unknown command"),
        (b"+acl|nosuch", b"Unknown command"),
        (b"-select|0", b"Unknown command"),
        (b"+acl|list|x", b"first-arg of a subcommand"),
        (b"%~a", b"Syntax"),
        (b"%R", b"Syntax"),
        (b"~* ~a", b"after the * pattern"),
        (b"#abc", b"64 characters"),
        (b"<p", b"does not exist"),
        (b"(+get", b"Unmatched"),
        (b"((+get))", b"Syntax"),
        (b"(on)", b"Syntax"),
        (b"db=1,", b"Syntax"),
        (b"db=-1", b"out of range"),
        pytest.param(b"db=" + b"9" * 5000, b"out of range", id="huge db"),
    ],
)
def test_bad_rules_are_refused(catalog, rules, reason):
    with pytest.raises(RuleError) as caught:
        User(catalog, rules.split())
    assert reason in caught.value.reason


def test_a_description_gives_the_same_rights(catalog):
    """Processes get users as rules, so any loss here would be a hole."""
    rng = random.Random(1)
    names = b"get select acl acl|list acl|cat @read @slow @admin @connection @all".split()
    choices = [sign + name for sign in (b"+", b"-") for name in names]
    choices += b"+select|0 %R~* %W~* ~a resetkeys db=1 resetdbs alldbs".split()

    def rights(user):
        root = user.selectors[0]
        commands = [root.allows_command(n, [b"0"]) for n in range(len(catalog.names))]
        keys = [root.allows_key(key, needs) for key in (b"a", b"b") for needs in range(4)]
        return commands, keys, root.allows_db(0), root.allows_db(1)

    for _ in range(300):
        user = User(catalog, rng.choices(choices, k=8))
        assert rights(User(catalog, user.rules())) == rights(user), user.rules()


def test_passwords(catalog):
    user = User(catalog, b"on >one >two >three <two".split())
    assert [user.accepts(p) for p in (b"one", b"two", b"three", b"")] == [True, False, True, False]
    user.apply([b"off"])
    assert not user.accepts(b"one")


def test_a_file_reports_every_bad_line_without_its_passwords(catalog):
    text = b"user a on\r\n\n# note\nuser a\nuser b <secret\nsecret\nuser c +nosuch\nuser d (>secret"
    with pytest.raises(RuleError) as caught:
        parse_users(text, b"f", catalog, False)
    reason = caught.value.reason
    assert all(place in reason for place in (b"line 4", b"f:5", b"f:6", b"f:7", b"f:8"))
    assert b"secret" not in reason


def test_the_log_groups_recent_repeats_and_keeps_the_newest():
    log = DenialLog()
    for key, when in [(b"a", 0), (b"b", 1), (b"a", 2), (b"b", 70_000)]:
        log.add(Denial([b"key", b"toplevel", key, b"u"], b"", when, when), 2)
    assert [(d.subject[2], d.count, d.id) for d in log.entries] == [(b"b", 1, 2), (b"a", 2, 0)]
