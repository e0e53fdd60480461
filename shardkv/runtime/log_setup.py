"""Log lines, with the time, the level and the process that wrote them."""

import contextlib
import errno
import logging
import os
import sys
import syslog
from pathlib import Path

from shardkv.config.errors import ConfigError
from shardkv.config.settings import Settings

_LEVELS = {
    "debug": logging.DEBUG,
    "verbose": logging.DEBUG,
    "notice": logging.INFO,
    "warning": logging.WARNING,
    "nothing": logging.CRITICAL + 1,
}
_PRIORITIES = {
    logging.DEBUG: syslog.LOG_DEBUG,
    logging.INFO: syslog.LOG_NOTICE,
    logging.WARNING: syslog.LOG_WARNING,
}
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}


class _OneLine(logging.Formatter):
    """Escapes control characters, so that users' text cannot forge a line or drive a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record).translate(_ESCAPES)
        return line.encode(errors="backslashreplace").decode()


class _LogFile(logging.Handler):
    """Appends to the file at a path, and follows the path when the file is rotated.

    While the path cannot be opened, lines go on to the old file. If there is none, they go to
    standard error.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._fd: int | None = None
        self._follow_path()

    def emit(self, record: logging.LogRecord) -> None:
        self._follow_path()
        try:
            line = f"{self.format(record)}\n".encode(errors="backslashreplace")
            os.write(2 if self._fd is None else self._fd, line)
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        self._use(None)
        super().close()

    def _follow_path(self) -> None:
        with contextlib.suppress(OSError):
            if self._fd is not None and os.path.samestat(os.stat(self._path), os.fstat(self._fd)):
                return
        with contextlib.suppress(OSError):
            self._use(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666))

    def _use(self, fd: int | None) -> None:
        old, self._fd = self._fd, fd
        if old is not None:
            with contextlib.suppress(OSError):  # NFS reports failed writes here.
                os.close(old)


class _Syslog(logging.Handler):
    """The C library reconnects when the daemon restarts, and drops lines while there is none."""

    def __init__(self, ident: str, facility: str) -> None:
        super().__init__()
        ident = ident.encode(errors="backslashreplace").decode()
        code = getattr(syslog, f"LOG_{facility.upper()}")
        syslog.openlog(ident, syslog.LOG_PID | syslog.LOG_NDELAY, code)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            syslog.syslog(_PRIORITIES.get(record.levelno, syslog.LOG_ERR), self.format(record))
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        syslog.closelog()
        super().close()


def check_log_file(path: str) -> None:
    """Raise ConfigError if the log file cannot be written.

    This does not create the file, which might then belong to the wrong user.
    """
    try:
        if Path(path).is_fifo():
            return  # Opening it would wait for a reader, and closing it would end that reader.
        if os.path.exists(path):
            os.close(os.open(path, os.O_WRONLY | os.O_APPEND))
        elif path:
            folder = os.path.join(os.path.dirname(path), "")
            os.stat(folder)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, "its directory is not writable")
    except OSError as error:
        raise ConfigError(f"cannot open logfile {path}: {error.strerror}") from None


def start_logging(settings: Settings, process: str) -> None:
    """Set up this process's logging.

    It never fails, so that a dead child can be replaced even when the log file cannot be opened.
    """
    log = logging.getLogger("shardkv")
    handler: logging.Handler = logging.StreamHandler(sys.stdout)
    if settings.logfile:
        handler = _LogFile(settings.logfile)
    layout = f"%(asctime)s.%(msecs)03d %(levelname)s {process}[%(process)d] %(message)s"
    handler.setFormatter(_OneLine(layout, "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    if settings.syslog_enabled:
        handler = _Syslog(settings.syslog_ident, settings.syslog_facility)
        handler.setFormatter(_OneLine(f"{process}: %(message)s"))
        log.addHandler(handler)
    logging.raiseExceptions = False  # A failure to log, as on a full disk, must print no traceback.
    set_log_level(settings)


def set_log_level(settings: Settings) -> None:
    logging.getLogger("shardkv").setLevel(_LEVELS[settings.loglevel])
