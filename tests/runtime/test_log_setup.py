import logging
import os
import resource
import syslog

import pytest

from shardkv.config.settings import Settings
from shardkv.engine.stats.resident import resident_bytes
from shardkv.runtime.log_setup import start_logging


@pytest.fixture
def log(monkeypatch):
    logger = logging.getLogger("shardkv")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logging, "raiseExceptions", True)
    yield logger
    logger.setLevel(logging.NOTSET)
    for handler in logger.handlers:
        handler.close()


def test_the_log_follows_its_path_whenever_that_can_be_opened(log, tmp_path, capfd):
    path = tmp_path / "logs/log"
    start_logging(Settings(logfile=str(path)), "proxy")
    log.warning("first")
    path.parent.mkdir()
    log.warning("second")
    path.parent.rename(tmp_path / "old")
    log.warning("third")
    path.parent.mkdir()
    log.warning("fourth")
    texts = (capfd.readouterr().err, (tmp_path / "old/log").read_text(), path.read_text())
    messages = [[line.split()[-1] for line in text.splitlines()] for text in texts]
    assert messages == [["first"], ["second", "third"], ["fourth"]]


def test_logging_and_figures_outlast_a_lack_of_descriptors(log, tmp_path):
    start_logging(Settings(logfile=str(tmp_path / "log")), "proxy")
    os.rename(tmp_path / "log", tmp_path / "log.1")
    resident = resident_bytes()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        log.warning("kept")
        assert resident_bytes() == resident
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "kept" in (tmp_path / "log.1").read_text()


def test_syslog_gets_each_line_with_its_priority(log, monkeypatch):
    calls = []
    monkeypatch.setattr(syslog, "openlog", lambda ident, _, code: calls.append((ident, code)))
    monkeypatch.setattr(syslog, "syslog", lambda *arguments: calls.append(arguments))
    start_logging(Settings(syslog_enabled=True, syslog_facility="local3"), "proxy")
    log.debug("too low")
    log.info("a\nb\0")
    log.error("c")
    assert calls == [
        ("redis", syslog.LOG_LOCAL3),
        (syslog.LOG_NOTICE, "proxy: a\\x0ab\\x00"),
        (syslog.LOG_ERR, "proxy: c"),
    ]
