"""How much of this process is in memory."""

import resource
from pathlib import Path
from typing import Final

_last_reading: Final = [0]


def resident_bytes() -> int:
    """While the process has no descriptor to spare, this repeats its last reading."""
    try:
        pages = int(Path("/proc/self/statm").read_bytes().split()[1])
        _last_reading[0] = pages * resource.getpagesize()
    except OSError:
        pass
    return _last_reading[0]
