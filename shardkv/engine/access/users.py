"""One process's parsed copy of the users."""

from typing import final

from shardkv.acl.catalog import Catalog
from shardkv.acl.user import DEFAULT_USER, User, default_user
from shardkv.config.tenant import Tenant
from shardkv.config.text import to_bytes
from shardkv.engine.registry import ALL_COMMANDS
from shardkv.engine.shared_state import TENANTS, USERS, SharedState


def command_catalog() -> Catalog:
    catalog = Catalog()
    for command in ALL_COMMANDS:
        catalog.add(command.name, command.categories)
    return catalog


@final
class UserTable:
    """The ACL's users, and each tenant's login, which is a user that has the tenant's name."""

    def __init__(self, shared: SharedState) -> None:
        self.users: dict[bytes, User] = {}
        # Once true it stays true, since a client may outlive its deleted user by a few commands.
        self.needs_checks = False
        self._shared = shared
        self._catalog = command_catalog()
        self._logins: dict[bytes, User] = {}  # Each is parsed when it is first needed.
        self.nobody = User(self._catalog, [])

    def find(self, name: bytes) -> User | None:
        user = self.users.get(name) or self._logins.get(name)
        if user is None and name in self._shared.topic(TENANTS):
            rules = Tenant(*self._shared.topic(TENANTS)[name]).login_rules()
            user = self._logins[name] = User(self._catalog, rules)
        return user

    def refresh(self, name: bytes | None) -> None:
        """Parse one user again after a change to shared state or, with None, all of them."""
        declared = self._shared.topic(USERS)
        for each in [*self.users, *declared] if name is None else [name]:
            self._logins.pop(each, None)
            if each in declared:
                user = self.users[each] = User(self._catalog, declared[each])
                self.needs_checks |= each != DEFAULT_USER or not user.unrestricted
            else:
                self.users.pop(each, None)
        if DEFAULT_USER not in self.users:
            password = to_bytes(self._shared.settings.requirepass)
            self.users[DEFAULT_USER] = default_user(self._catalog, password)
