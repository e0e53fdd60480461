"""Looking at streams in tests."""


def _fields(flat):
    return dict(zip(flat[::2], flat[1::2], strict=True))


def stream_state(client, key, consumer_times=False):
    """What XINFO STREAM FULL says over RESP2, less what depends on layout or is Redis 8's own."""
    info = _fields(client("XINFO", "STREAM", key, "FULL", "COUNT", 0))
    state = {
        name: value
        for name, value in info.items()
        if not name.startswith((b"radix-", b"idmp-", b"pids-", b"iids-"))
    }
    state[b"groups"] = [_fields(group) for group in info[b"groups"]]
    for group in state[b"groups"]:
        group.pop(b"nacked-count", None)
        group[b"consumers"] = [_fields(consumer) for consumer in group[b"consumers"]]
        if not consumer_times:
            for consumer in group[b"consumers"]:
                del consumer[b"seen-time"], consumer[b"active-time"]
    return state


def all_streams(client, consumer_times=False):
    keys = [key for key in client("KEYS", "*") if client("TYPE", key) == "stream"]
    return {key: stream_state(client, key, consumer_times) for key in keys}
