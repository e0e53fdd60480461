import pytest

from shardkv.acl.user import User
from shardkv.commands.admin.acl import initial_users, settings_with_users
from shardkv.config.errors import ConfigError
from shardkv.config.settings import Settings
from shardkv.engine.access.confinement import may_see_db
from shardkv.engine.access.users import command_catalog
from shardkv.engine.client import CLOSING
from shardkv.engine.registry import look_up
from shardkv.engine.shared_state import USERS
from support.local import WAITING, LocalServer
from support.resp import Error

NO_DB = Error("NOPERM No permissions to access database")
NO_KEY = Error("NOPERM No permissions to access a key")


def declare(local, rules):
    user = User(command_catalog(), [b"on", b">pw", *rules.encode().split()])
    local.context.supervisor.share(USERS, b"u", user.rules())


@pytest.fixture
def login(local):
    def log_in(rules):
        declare(local, rules)
        client = local.client()
        assert client("AUTH u pw") == "OK"
        return client

    return log_in


def test_a_password_alone_opens_no_gate():
    local = LocalServer(requirepass="pw")
    r = local.client()
    assert r("RESET") == "RESET"
    assert r("GET k") == Error("NOAUTH Authentication required.")
    assert r("HELLO 3").text.startswith("NOAUTH HELLO")
    assert r("AUTH wrong").text.startswith("WRONGPASS")
    assert r("AUTH nobody pw").text.startswith("WRONGPASS")
    assert r("HELLO 3 AUTH default pw SETNAME me")[b"proto"] == 3
    assert r("GET k") is None
    assert local.context.mode == r.call.client.mode == 0


def test_keys_are_readable_or_writable(login):
    u = login("+@all %R~r* %W~w*")
    assert u("GET r") is None
    assert u("SET w 1") == "OK"
    assert u("SET r 1") == u("GET w") == u("SET w 1 GET") == u("MGET r w") == NO_KEY


def test_a_request_must_fit_one_selector_whole(login):
    u = login("(+get ~a* db=0) (+set ~b* db=0) (+@all ~* db=1)")
    assert u("GET a") is None
    assert u("GET b") == NO_KEY
    assert u("DEL a") == Error("NOPERM User u has no permissions to run the 'del' command")
    assert u("SELECT 1") == "OK"
    assert u("DEL a") == 0


@pytest.mark.parametrize("request_", ["GET k", "DBSIZE", "KEYS *", "WATCH k", "EVAL return 0"])
def test_db_rules_hold_in_the_db_that_a_connection_starts_in(login, request_):
    u = login("+@all ~* db=1")
    assert u("PING") == "PONG"
    assert u(request_) == NO_DB


def test_db_rules_hold_for_select_in_transactions_and_scripts(local, login):
    u = login("+@all ~* db=1")
    replies = [u(line) for line in ("MULTI", "SELECT 1", "SET k v", "EXEC")]
    assert replies == ["OK", "QUEUED", "QUEUED", ["OK", "OK"]]
    assert u("SELECT 0") == NO_DB
    assert u("SELECT 99") == Error("ERR DB index is out of range")
    assert "ACL failure in script" in u("EVAL", "redis.call('select', 0)", 0).text
    assert u("EVAL", "return redis.acl_check_cmd('select', 0)", 0) is None
    assert u("EVAL", "return redis.acl_check_cmd('select', 1)", 0) == 1
    assert [may_see_db(u.call, db) for db in (0, 1)] == [False, True]


def test_rules_are_checked_again_at_exec(local, login):
    u = login("+@all ~*")
    for line in ("MULTI", "SET a 1", "SET b 1"):
        u(line)
    declare(local, "+@all ~b")
    refused, done = u("EXEC")
    assert refused.text.startswith("NOPERM ACLs rules changed")
    assert done == "OK"
    assert local.client()("EXISTS a") == 0


def test_rules_are_checked_again_after_a_wait(local, r, login):
    u = login("+@all ~*")
    assert u("BLPOP q 0") is WAITING
    declare(local, "+@all ~other")
    r("RPUSH q job")
    assert u.read() == NO_KEY
    assert r("LLEN q") == 1


def test_a_client_that_outlives_its_user_can_do_nothing(local, login):
    u = login("+@all ~* &*")
    local.context.supervisor.share(USERS, b"u", None)
    assert u("SET k v").text.startswith("NOPERM")
    assert u.call.client.mode & CLOSING


@pytest.mark.parametrize("line", ["POST / HTTP/1.1", "host: localhost"])
def test_http_closes_the_connection_unanswered(r, line):
    assert r.raw(line) == b""
    assert r.call.client.mode & CLOSING


@pytest.mark.parametrize(
    "line",
    [
        b"AUTH secret",
        b"HELLO 3 auth u secret",
        b"ACL SETUSER u >secret",
        b"ACL DRYRUN u AUTH secret",
    ],
)
def test_passwords_are_redacted(local, line):
    name, *args = line.split()
    shown = look_up(local.context.commands, name, args).redacted(args)
    assert len(shown) == len(args)
    assert shown[-1] == b"(redacted)"


def test_a_bad_declaration_names_its_user_and_no_password(local):
    with pytest.raises(ConfigError, match="'bob'") as caught:
        initial_users(Settings(user=[["bob", "<secret"]]))
    assert "secret" not in str(caught.value)


def test_users_survive_being_written_as_directives(local):
    shared = local.context.shared
    shared.topic(USERS).update(initial_users(shared.settings))
    declare(local, "+get ~a (+set db=1)")
    settings = settings_with_users(shared)
    assert [line[0] for line in settings.user] == ["u"]
    assert initial_users(settings) == shared.topic(USERS)


def test_sort_patterns_need_access_to_every_key(login):
    r = login("+@all ~mine*")
    r("RPUSH mine 2 1")
    assert r("SORT mine") == [b"1", b"2"]
    assert r("SORT mine STORE other") == NO_KEY
    for option in ["BY", "GET"]:
        denied = f"ERR {option} option of SORT denied due to insufficient ACL permissions."
        assert r("SORT_RO", "mine", option, "mine*") == Error(denied)
    assert login("+@all %R~*")("SORT_RO mine GET #") == [b"1", b"2"]
