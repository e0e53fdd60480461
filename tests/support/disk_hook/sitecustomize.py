"""Python runs this in every process of a server that `support.disks.WatchedDisk` starts.

It wraps the os module's file operations, to record them and to make them fail on demand.
"""

import errno
import fcntl
import json
import os
import signal

DATA = os.environ["WATCHED_DATA"]
CONTROL = os.environ["WATCHED_CONTROL"]


def ordered(name):
    return os.path.exists(os.path.join(CONTROL, name))


def take_order(name):
    try:
        os.rmdir(os.path.join(CONTROL, name))
    except FileNotFoundError:
        return False
    return True


def listing(folder):
    """A second link to each file keeps its inode number from being used again."""
    entries = {}
    for entry in os.scandir(folder):
        try:
            if not entry.is_dir():
                os.link(entry.path, os.path.join(CONTROL, f"inode-{entry.inode()}"))
        except FileExistsError:
            pass
        except FileNotFoundError:
            continue
        entries[entry.name] = None if entry.is_dir() else entry.inode()
    return entries


def record(**event):
    with open(os.path.join(CONTROL, "events"), "a") as events:
        fcntl.flock(events, fcntl.LOCK_EX)
        folders = [DATA, *(entry.path for entry in os.scandir(DATA) if entry.is_dir())]
        event["names"] = {os.path.relpath(folder, DATA): listing(folder) for folder in folders}
        events.write(json.dumps(event) + "\n")


def watching_sync(sync):
    def watched(fd):
        path = os.readlink(f"/proc/self/fd/{fd}")
        name = os.path.relpath(path, DATA)
        if name.startswith(".."):
            return sync(fd)
        if name.startswith("shard-1/log") and take_order("fail-a-sync"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if os.path.isdir(path) and ordered("directories-cannot-be-synced"):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        if os.path.isdir(path):
            event = {"folder": name, "entries": listing(path)}
        else:
            with open(f"/proc/self/fd/{fd}", "rb") as file:
                event = {"inode": os.fstat(fd).st_ino, "content": file.read().hex()}
        sync(fd)
        record(synced=name, **event)

    return watched


def watching_names(operation):
    def watched(path, *args, **options):
        operation(path, *args, **options)
        if str(path).startswith(DATA):
            record()

    return watched


def watched_writev(fd, buffers, writev=os.writev):
    if b"@" not in bytes(buffers[0]):  # only a hold's batch has that in its header
        return writev(fd, buffers)
    shard = os.path.basename(os.path.dirname(os.readlink(f"/proc/self/fd/{fd}")))
    if take_order(f"{shard}-dies-before-its-part"):
        os.kill(os.getpid(), signal.SIGKILL)
    written = writev(fd, buffers)
    if take_order(f"{shard}-dies-after-its-part"):
        os.kill(os.getpid(), signal.SIGKILL)
    return written


os.register_at_fork(after_in_child=lambda: ordered("workers-cannot-start") and os._exit(3))
os.fsync, os.fdatasync = watching_sync(os.fsync), watching_sync(os.fdatasync)
os.replace, os.unlink = watching_names(os.replace), watching_names(os.unlink)
os.writev = watched_writev
