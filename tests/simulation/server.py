"""The server under test: its settings, its starts, and what must never happen to it."""

import json
import logging

from simulation import internals
from simulation.clients import PATIENCE, PORT, Connection
from simulation.descriptors import Stream
from simulation.kernel import kernel
from simulation.operations import DATABASES
from support.resp import Error

_QUIET = 0.15  # seconds without traffic, after which no request can still be on its way


class Server:
    def __init__(self, directory, settings):
        self.directory = directory
        self.settings = settings
        self.supervisor = None
        self.may_exit = False
        self.is_starting = False
        self.deaths = []  # the times at which all its processes were gone
        directory.mkdir()
        kernel.on_exit = self._check_exit
        log = logging.getLogger(internals.LOGGER)
        log.handlers = []
        log.addHandler = lambda handler: None  # all the processes share this one logger
        log.handle = self._check_log_record

    @property
    def snapshot_path(self):
        return self.directory / "dump.rdb"

    def worker_of(self, db):
        return self._manifest()["placement"][db]

    def shared_workers(self):
        return self._manifest()["shared_workers"]

    def processes(self):
        return [self.supervisor, *self._children()]

    def workers(self):
        return [each for each in self._children() if each.name.startswith("worker")]

    def proxies(self):
        return [each for each in self._children() if each.name == "proxy"]

    def start(self):
        settings = {
            "bind": "127.0.0.1",
            "port": PORT,
            "dir": self.directory,
            "databases": DATABASES,
            "auto-isolate": 0,  # It goes by the real CPU clock.
            "appendonly": "yes",
            "rdbcompression": "no",
            "enable-debug-command": "yes",
            **self.settings,
        }
        arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        kernel.note(f"starts the server with {self.settings}")
        self.may_exit, self.is_starting = False, True
        self.supervisor = kernel.start_process(lambda: internals.run_supervisor(arguments))

    def wait_until_settled(self):
        """Until every db takes writes, and nothing that clients have given up on is left to run."""
        deadline = kernel.now + PATIENCE
        while not (self._is_quiet() and self._serves_every_db()):
            assert kernel.now < deadline, "the server does not recover"
            kernel.sleep(_QUIET / 3)
        self.is_starting = False

    def _manifest(self):
        return json.loads((self.directory / "manifest").read_bytes())

    def _children(self):
        return [p for p in kernel.processes if p.parent is self.supervisor and p.is_alive]

    def _is_quiet(self):
        return kernel.now > Stream.last_traffic + _QUIET and kernel.is_idle()

    def _serves_every_db(self):
        try:
            with Connection() as connection:
                commands = [
                    each for db in range(DATABASES) for each in (("SELECT", db), ("DEL", "absent"))
                ]
                if any(isinstance(reply, Error) for reply in connection.ask_all(commands)):
                    return False
                # This covers the workers that have only a tenant's dbs.
                return b"aof_last_write_status:ok" in connection.ask("INFO", "persistence")
        except ConnectionError:
            return False

    def _check_exit(self, process):
        if process is self.supervisor:
            self.deaths.append(kernel.now)
        is_expected = (
            process.killer is kernel.tester
            or not self.supervisor.is_alive
            or process.name == "library trial"  # It ends when it has done its one job.
            or (self.may_exit and self.supervisor in (process, process.killer))
            # A change of placement ends with the replacement of a worker.
            or (self.is_starting and process.killer is self.supervisor and process.name != "proxy")
            # A worker is ended if it has been retired, or is new and its shard cannot be written.
            or (process.killer is self.supervisor and self._has_no_shard(process))
        )
        if not is_expected:
            kernel.fail(f"{process.name} died though no fault killed it")

    def _has_no_shard(self, process):
        kind, _, number = process.name.partition("-")
        return kind == "worker" and int(number) >= len(self._manifest()["shards"])

    def _check_log_record(self, record):
        text = logging.Formatter().format(record).replace(str(self.directory), "DIR")
        kernel.note(f"logs: {text}")
        if "have exchanged workers" in text:
            kernel.seen["swap by placement"] += 1
        if record.exc_info:
            kernel.fail(f"{kernel.process.name} logged an exception: {text}")
