"""The thread that looks after a worker while its main thread is stuck in a script."""

import logging
import threading
import time
from collections.abc import Callable

_log = logging.getLogger("shardkv")

_PERIOD = 0.2
_PERIOD_WHILE_STUCK = 0.001


def start_stand_in_thread(stand_in: Callable[[], bool]) -> None:
    """Call `stand_in` regularly, for ever. It returns whether the main thread is stuck."""

    def run() -> None:
        while True:
            time.sleep(_PERIOD_WHILE_STUCK if stand_in() else _PERIOD)

    try:
        threading.Thread(target=run, name="stand-in", daemon=True).start()
    except RuntimeError as error:
        _log.warning("%s, so a script that is stuck in a library function cannot be ended", error)
