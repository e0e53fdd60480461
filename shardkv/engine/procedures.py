"""Functions that one process can have another run.

A procedure takes the host that runs it, then plain data, and returns the same.
"""

from collections.abc import Callable
from typing import Any, Final, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

PROCEDURES: Final[dict[str, Callable[..., Any]]] = {}


def procedure(name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        assert name not in PROCEDURES, name
        PROCEDURES[name] = function
        return function

    return register
