"""Log lines, with the time, the level and the process that wrote them."""

import logging
import logging.handlers
import sys

from shardkv.config.settings import Settings

_LEVELS = {
    "debug": logging.DEBUG,
    "verbose": logging.DEBUG,
    "notice": logging.INFO,
    "warning": logging.WARNING,
    "nothing": logging.CRITICAL + 1,
}
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}


class _OneLine(logging.Formatter):
    """Users' text must not forge a line or steer a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record).translate(_ESCAPES)
        return line.encode(errors="backslashreplace").decode()


def start_logging(settings: Settings, process: str) -> None:
    handler: logging.Handler = logging.StreamHandler(sys.stdout)
    if settings.logfile:
        handler = logging.handlers.WatchedFileHandler(settings.logfile, encoding="utf-8")
    layout = f"%(asctime)s.%(msecs)03d %(levelname)s {process}[%(process)d] %(message)s"
    handler.setFormatter(_OneLine(layout, "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("shardkv").addHandler(handler)
    logging.raiseExceptions = False  # a full disk under the log must not add tracebacks
    set_log_level(settings)


def set_log_level(settings: Settings) -> None:
    logging.getLogger("shardkv").setLevel(_LEVELS[settings.loglevel])
