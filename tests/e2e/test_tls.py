import contextlib
import os
import shutil
import socket
import ssl
import subprocess

import pytest
import redis
from cryptography.hazmat.primitives import serialization

from shardkv.proxy.tls import MOST_HANDSHAKES
from support.certificates import Certificates
from support.processes import HOST, SHARDKV, ServerProcess, wait_until
from support.resp import encode, read_reply


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def running(tmp_path_factory, tls):
    directory = tmp_path_factory.mktemp("tls") / "data"
    server = ServerProcess(SHARDKV, directory, "--workers", 2, *tls.server_flags())
    yield server.start()
    server.kill()


@pytest.fixture
def admin(running):
    with running.client() as client:
        yield client
        client.flushall()
        client.config_set("tls-auth-clients", "yes", "tls-protocols", "", "timeout", 0)


def connect(tls, context=None):
    plain = socket.create_connection((HOST, tls.port), timeout=30)
    context = context or tls.client_context()
    return context.wrap_socket(plain, server_hostname=HOST, suppress_ragged_eofs=False)


def pings(tls, context):
    try:
        with connect(tls, context) as secure:
            secure.sendall(b"PING\r\n")
            return secure.recv(100) == b"+PONG\r\n"
    except (ssl.SSLError, ConnectionError):
        return False


def proxy_descriptors(admin):
    return len(os.listdir(f"/proc/{admin.info('shards')['proxy_pid']}/fd"))


def test_redis_py_reaches_every_worker_under_its_own_address(tls, admin):
    files = {"ssl_ca_certs": tls.ca, "ssl_certfile": tls.client_cert, "ssl_keyfile": tls.client_key}
    value = os.urandom(3 << 20)
    for db in (0, 1):
        with redis.Redis(HOST, tls.port, db, ssl=True, **files) as client:
            for _ in range(5):
                client.set("key", value)
            assert client.get("key") == value
    with connect(tls) as secure:
        secure.sendall(b"AUTH nobody wrong\r\n")
        secure.recv(100)
        seen = admin.execute_command("ACL", "LOG", 1)
        assert f"addr={HOST}:{secure.getsockname()[1]} laddr={HOST}:{tls.port}" in str(seen)


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is not on PATH")
def test_redis_cli(tls, admin):
    command = ["redis-cli", *tls.client_flags(), "-n", "1", "set", "greeting", "hello"]
    assert subprocess.check_output(command) == b"OK\n"


def test_config_set_decides_which_new_clients_get_in(tls, admin, tmp_path):
    anonymous = tls.client_context(identified=False)
    stranger = tls.client_context(identified=False)
    other = Certificates(tmp_path)
    stranger.load_cert_chain(other.client_cert, other.client_key)
    old = tls.client_context()
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    assert [pings(tls, each) for each in (anonymous, stranger, old)] == [False, False, True]
    admin.config_set("tls-auth-clients", "optional", "tls-protocols", "TLSv1.3")
    assert [pings(tls, each) for each in (anonymous, stranger, old)] == [True, False, False]


def test_config_set_refuses_what_openssl_does(tls, admin):
    with pytest.raises(redis.ResponseError, match="tls-ciphers"):
        admin.config_set("tls-ciphers", "NO-SUCH-CIPHER")
    assert pings(tls, None)


def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(tls, admin):
    def served():
        with connect(tls) as secure:
            return secure.getpeercert()["serialNumber"]

    first = served()
    tls.cert.write_text("half written")
    assert served() == first
    tls.issue(tls.cert, tls.key)
    assert served() != first


def test_a_long_pipeline_sent_before_any_read_and_half_closed_gets_every_reply(tls, admin):
    value = b"v" * 100_000
    with connect(tls) as secure, secure.makefile("rb") as stream:
        secure.sendall(encode("ECHO", value) * 200)
        socket.socket.shutdown(secure, socket.SHUT_WR)
        assert all(read_reply(stream) == value for _ in range(200))
        assert stream.read() == b""  # an unannounced end would raise


def test_a_blocked_client_that_leaves_takes_no_element(tls, admin):
    with connect(tls) as secure:
        secure.sendall(b"BLPOP jobs 0\r\n")
        wait_until(lambda: admin.info("clients")["blocked_clients"] == 1)
    wait_until(lambda: admin.info("clients")["blocked_clients"] == 0)
    admin.rpush("jobs", "one")
    assert admin.llen("jobs") == 1


def test_plain_text_and_silence_are_closed(tls, admin):
    with socket.create_connection((HOST, tls.port), timeout=5) as plain:
        plain.sendall(b"PING\r\n")
        assert b"PONG" not in plain.makefile("rb").read()
    admin.config_set("timeout", 1)
    with socket.create_connection((HOST, tls.port), timeout=5) as silent:
        admin.ping()
        assert silent.recv(1) == b""
    admin.connection_pool.disconnect()


def test_unfinished_handshakes_are_bounded_and_leave_nothing(tls, admin):
    before = proxy_descriptors(admin)
    with contextlib.ExitStack() as stack:
        for _ in range(MOST_HANDSHAKES + 50):
            stack.enter_context(socket.create_connection((HOST, tls.port)))
        assert pings(tls, None)
        assert proxy_descriptors(admin) <= before + MOST_HANDSHAKES + 3
    wait_until(lambda: proxy_descriptors(admin) <= before)


def test_a_key_with_a_passphrase_and_no_plain_port(make_server, tmp_path):
    tls = Certificates(tmp_path / "certificates")
    key = serialization.load_pem_private_key(tls.key.read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"open sesame")
    pem, layout = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    tls.key.write_bytes(key.private_bytes(pem, layout, locked))
    server = make_server(*tls.server_flags(), "--port", 0)
    assert server.launch().process.wait(30) == 1
    assert "tls-key-file-pass" in server.log()
    server.launch("--tls-key-file-pass", "open sesame")
    wait_until(lambda: "Ready to accept" in server.log())
    assert pings(tls, None)


@pytest.mark.parametrize(
    ("flag", "file", "complaint"),
    [
        ("--tls-cert-file", "missing", "tls-cert-file {}: No such file"),
        ("--tls-cert-file", "server.key", "tls-cert-file {}: it holds no PEM certificate"),
        ("--tls-key-file", "client.key", "tls-key-file {}: it is not the key of"),
        ("--tls-ca-cert-file", "server.key", "tls-ca-cert-file {}: it holds no PEM certificate"),
        ("--tls-ca-cert-file", "", "tls-auth-clients needs tls-ca-cert-file"),
    ],
)
def test_bad_files_refuse_the_start(make_server, tls, flag, file, complaint):
    path = file and tls.ca.with_name(file)
    server = make_server(*tls.server_flags(), flag, path).launch()
    assert server.process.wait(30) == 1
    (line,) = server.log().splitlines()
    assert complaint.format(path) in line
