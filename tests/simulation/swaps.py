"""SWAPDBs that change the placement, without the log. With it, the usual checks cover them."""

from simulation.clients import PATIENCE, Connection
from simulation.kernel import kernel
from simulation.moves import strike
from simulation.operations import DATABASES
from simulation.server import Server
from support.resp import Error

random = kernel.random


def swap_without_the_log(directory, rounds):
    """Each db holds a name. A worker's death undoes no swap, and a start goes back to the save."""
    server = Server(directory, {"workers": random.choice([2, 3]), "appendonly": "no", "save": ""})
    server.start()
    server.wait_until_settled()
    names = [b"name-%d" % db for db in range(DATABASES)]
    with Connection() as connection:
        for db, name in enumerate(names):
            connection.ask_all([("SELECT", db), ("SET", name, "value")])
    saved = None
    for _ in range(rounds):
        if saved is None or random.random() < 0.4:
            saved = names
            with Connection() as connection:
                assert connection.ask("SAVE") == "OK"
        supervisor, swapper = server.supervisor, _Swapper(names)
        kernel.sleep(kernel.between(0.001, 0.05))
        strike(server, before=swapper.stop)
        assert kernel.wait(lambda each=swapper: each.is_done, PATIENCE), "a swap never ends"
        server.wait_until_settled()
        with Connection() as connection:
            found = [
                connection.ask_all([("SELECT", n), ("KEYS", "*")])[1] for n in range(DATABASES)
            ]
        allowed = swapper.outcomes if server.supervisor is supervisor else [saved]
        assert found in ([[name] for name in each] for each in allowed), f"mixed up: {found}"
        names = [name for (name,) in found]


class _Swapper:
    def __init__(self, names):
        self.outcomes = [names]  # There are two while a swap may or may not have happened.
        self.is_done = self._is_stopped = False
        self._connection = Connection()
        kernel.start_thread(self._run)

    def stop(self):
        self._is_stopped = True

    def _run(self):
        try:
            with self._connection as connection:
                connection.ask("SELECT", random.randrange(DATABASES))
                while not self._is_stopped and len(self.outcomes) == 1:
                    first, second = random.sample(range(DATABASES), 2)
                    names = self.outcomes[0].copy()
                    names[first], names[second] = names[second], names[first]
                    self.outcomes.append(names)
                    if not isinstance(connection.ask("SWAPDB", first, second), Error):
                        self.outcomes = [names]
        except ConnectionError:
            pass
        self.is_done = True
