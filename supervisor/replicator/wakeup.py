"""How a turn tells the tasks that something has changed."""

from collections.abc import Awaitable
from typing import final

import trio


@final
class Wakeup:
    """A parking lot that costs a turn nothing while no task is parked."""

    def __init__(self) -> None:
        self._lot = trio.lowlevel.ParkingLot()
        self._may_have_tasks = False

    def park(self) -> Awaitable[None]:
        self._may_have_tasks = True
        return self._lot.park()

    def unpark_all(self) -> None:
        if self._may_have_tasks:
            self._may_have_tasks = False
            self._lot.unpark_all()
