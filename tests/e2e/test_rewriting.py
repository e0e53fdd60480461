"""CONFIG REWRITE on a running server."""

import resource

from support.processes import SHARDKV, ServerProcess


def test_the_automatic_workers_and_a_lowered_maxclients_are_not_written(tmp_path):
    path = tmp_path / "redis.conf"
    path.write_text("")
    server = ServerProcess([*SHARDKV, path], tmp_path / "data", "--databases", 2)
    try:
        server.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500)))
        client = server.client()
        assert int(client.config_get("maxclients")["maxclients"]) < 500
        assert client.config_get("workers") == {"workers": "2"}
        client.config_rewrite()
    finally:
        server.kill()
    written = {line.split()[0] for line in path.read_text().splitlines()}
    assert "databases" in written and not written & {"workers", "maxclients"}
