"""What a client carries from process to process."""

from typing import Any, Final, final

from mypy_extensions import i64

# Modes. A client with none of them, in a process with none of its own, skips every gate.
UNAUTHENTICATED: Final = 1 << 0
IN_MULTI: Final = 1 << 1
MULTI_FAILED: Final = 1 << 2
CLOSING: Final = 1 << 3  # close once the replies are sent
SUBSCRIBED: Final = 1 << 4
MONITORING: Final = 1 << 5
TRACKING: Final = 1 << 6
REDIRECT_TARGET: Final = 1 << 7
NO_TOUCH: Final = 1 << 8
NO_EVICT: Final = 1 << 9
REPLY_OFF: Final = 1 << 10
REPLY_SKIP_NEXT: Final = 1 << 11
REPLY_SKIP: Final = 1 << 12
BROADCAST: Final = 1 << 13
OPT_IN: Final = 1 << 14
OPT_OUT: Final = 1 << 15
CACHING_GIVEN: Final = 1 << 16
ON_TRIAL: Final = 1 << 17  # see reserve.py
FUNCTIONS_ONLY: Final = 1 << 18  # Its SYNC leaves out the keys.
NO_LOOP: Final = 1 << 19
REDIRECTS: Final = 1 << 20  # Its invalidations go to another client.
SNAPSHOT_ONLY: Final = 1 << 24  # Its SYNC ends with the file.
IS_SHARDKV: Final = 1 << 25
REPLICA: Final = 1 << 26
SENTINEL: Final = 1 << 27  # see sentinel.py
RESUMES_WAIT: Final = 1 << 28  # Its next request was blocked elsewhere, until `wait_deadline`.

TRACKING_MODES: Final = (
    TRACKING | BROADCAST | OPT_IN | OPT_OUT | CACHING_GIVEN | NO_LOOP | REDIRECTS
)

GETS_PUSHES: Final = SUBSCRIBED | MONITORING | TRACKING | REDIRECT_TARGET
# Only the proxy can tell which pushes are for these, so their sockets stay there.
PINNED: Final = SUBSCRIBED | MONITORING | BROADCAST | REDIRECTS | REDIRECT_TARGET

ClientState = list[Any]  # A client on its way to another process. Its id comes first.

_LOCAL: Final = (b"127.", b"[::1]:", b"[::ffff:127.", b"/")


def is_local(address: bytes) -> bool:
    return address.startswith(_LOCAL)


@final
class Client:
    def __init__(self, client_id: i64 = 0) -> None:
        self.id = client_id
        self.mode: i64 = 0
        self.db: i64 = 0  # A server-wide number, also in a tenant.
        self.tenant: i64 = 0  # Its id, or 0 for the host.
        self.on_tenants_port = False
        self.resp3 = False
        self.chose_db = False  # It has selected or used a db, so PING reports on that db's worker.
        self.user = b"default"
        self.name = b""
        self.library = b""
        self.library_version = b""
        self.address = b""
        self.local_address = b""
        self.created: i64 = 0  # milliseconds since the epoch
        self.last_active: i64 = 0
        self.last_command = b"NULL"
        self.queue: list[list[bytes]] = []  # the commands of a MULTI, names first
        self.queue_db: i64 = 0  # The db that the queued commands leave selected.
        self.queue_size: i64 = 0
        self.watched_dbs: list[int] = []
        self.watch_round: i64 = 0
        self.announced = b""  # A replica's own "ip:port", of which either part may be empty.
        self.wait_deadline = 0

    def watch_token(self) -> int:
        """Unique to this round of WATCH, so that a late order to drop a watch does no harm."""
        return int(self.id) << 20 | int(self.watch_round & 0xFFFFF)

    def is_on_unix_socket(self) -> bool:
        return self.address.endswith(b":0")  # no TCP peer has that port

    def export(self) -> ClientState:
        """The fields are spelled out here and in `restore`, since a loop slows relaying by 6%."""
        return [
            self.id,
            self.mode,
            self.db,
            self.tenant,
            self.on_tenants_port,
            self.resp3,
            self.chose_db,
            self.user,
            self.name,
            self.library,
            self.library_version,
            self.address,
            self.local_address,
            self.created,
            self.last_active,
            self.last_command,
            self.queue,
            self.queue_db,
            self.queue_size,
            self.watched_dbs,
            self.watch_round,
            self.announced,
            self.wait_deadline,
        ]

    def restore(self, state: ClientState) -> None:
        (
            self.id,
            self.mode,
            self.db,
            self.tenant,
            self.on_tenants_port,
            self.resp3,
            self.chose_db,
            self.user,
            self.name,
            self.library,
            self.library_version,
            self.address,
            self.local_address,
            self.created,
            self.last_active,
            self.last_command,
            self.queue,
            self.queue_db,
            self.queue_size,
            self.watched_dbs,
            self.watch_round,
            self.announced,
            self.wait_deadline,
        ) = state


def watcher_of(token: int) -> int:
    """The id of the client that a watch token is from."""
    return token >> 20


def client_from(state: ClientState) -> Client:
    client = Client()
    client.restore(state)
    return client
