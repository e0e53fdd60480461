"""The thread that looks after a worker while its main thread is stuck in a script."""

import threading
import time
from collections.abc import Callable

_PERIOD = 0.2
_PERIOD_WHILE_STUCK = 0.001


def start_stand_in_thread(stand_in: Callable[[], bool]) -> None:
    """Call `stand_in` regularly, for ever. It returns whether the main thread is stuck."""

    def run() -> None:
        while True:
            time.sleep(_PERIOD_WHILE_STUCK if stand_in() else _PERIOD)

    threading.Thread(target=run, name="stand-in", daemon=True).start()
