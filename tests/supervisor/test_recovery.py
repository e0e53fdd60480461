from unittest.mock import MagicMock

from shardkv_supervisor.persistence.recovery import Recovery


def test_info_shows_loading_until_the_start_has_ended():
    """Commands are still refused after the workers are ready, while old files are deleted."""
    fleet = MagicMock(workers=range(2), all_ready=lambda: True)
    recovery = Recovery(fleet, holds=MagicMock(), directory=MagicMock())
    assert recovery.report()["loading"] == 1
    recovery.finished.set()
    assert recovery.report()["loading"] == 0
