"""Restarts and tracebacks in servers' logs. One that a test did not ask for fails it."""

import re

_DEATH = re.compile(r"^.*\(pid (\d+)\) died of.*$", re.MULTILINE)

killed = set()  # the pids that tests have sent a deadly signal
watched = set()


class Incidents:
    """Of one server, over all its starts."""

    def __init__(self, log_path):
        self.deaths_are_expected = False
        self.tracebacks_are_expected = False
        self._log_path = log_path
        self._offset = None  # while no run of the server is being followed
        self._text = ""

    def follow(self):
        """The log has just been emptied for a start."""
        self._offset = 0
        watched.add(self)

    def stop_following(self):
        self._gather()
        self._offset = None

    def take_unexpected(self):
        self._gather()
        if self._offset is None:
            watched.discard(self)
        text, self._text = self._text, ""
        deaths = [found[0] for found in _DEATH.finditer(text) if int(found[1]) not in killed]
        unexpected = [] if self.deaths_are_expected else deaths
        if "Traceback" in text and not self.tracebacks_are_expected:
            unexpected.append(text[max(text.index("Traceback") - 300, 0) :][:4000])
        return unexpected

    def _gather(self):
        if self._offset is not None and self._log_path.exists():
            news = self._log_path.read_bytes()[self._offset :]
            self._offset += len(news)
            self._text += news.decode(errors="replace")
