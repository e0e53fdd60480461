"""The text of an `aclfile`: a line for each user."""

from shardkv.acl.catalog import Catalog
from shardkv.acl.errors import UNKNOWN_NAME, RuleError
from shardkv.acl.selector import is_one_word
from shardkv.acl.user import User


def user_line(name: bytes, rules: list[bytes]) -> bytes:
    return b" ".join([b"user", name, *rules])


def parse_users(
    text: bytes, path: bytes, catalog: Catalog, all_channels: bool
) -> dict[bytes, User]:
    """Parse the file. Raises one RuleError that lists every bad line and shows no password."""
    users: dict[bytes, User] = {}
    faults: list[bytes] = []
    for number, line in enumerate(text.split(b"\n"), 1):
        words = line.split()
        place = b"%b:%d" % (path, number)
        if not words or words[0].startswith(b"#"):
            continue
        if words[0] != b"user" or len(words) < 2:
            faults.append(place + b" should start with user keyword followed by the username.")
        elif words[1] in users:
            faults.append(b"WARNING: Duplicate user '%b' found on line %d." % (words[1], number))
        else:
            try:
                users[words[1]] = declare_user(words[1], words[2:], catalog, all_channels)
            except RuleError as error:
                faults.append(place + b": " + error.reason + b".")
    if faults:
        raise RuleError(b" ".join(faults))
    return users


def declare_user(name: bytes, rules: list[bytes], catalog: Catalog, all_channels: bool) -> User:
    """Build a user that a file declares. A RuleError's reason is safe to log."""
    check_name(name)
    try:
        return User(catalog, rules, all_channels)
    except RuleError as error:
        if not error.rule:
            raise RuleError(b"Unmatched parenthesis in selector definition") from None
        if error.reason == UNKNOWN_NAME and error.rule[:1] in (b"+", b"-"):
            words = (error.rule, error.reason)
            raise RuleError(b"Error in applying operation '%b': %b" % words) from None
        raise


def check_name(name: bytes) -> None:
    if not is_one_word(name):
        raise RuleError(b"Usernames can't contain spaces or null characters")
    if not name:
        raise RuleError(b"Usernames can't be empty")  # An aclfile could not hold such a user.
