"""Which saves may run together, and when one is due. No I/O."""

from enum import Enum, auto


class Job(Enum):
    SAVE = auto()
    BGSAVE = auto()
    REWRITE = auto()
    TRANSFER = auto()  # A backup of every db.


class Verdict(Enum):
    START = auto()
    REFUSED = auto()
    SCHEDULED = auto()
    WAIT = auto()  # Ask again when the running job has ended.


# For the running job and the requested one: the verdict, and the verdict with SCHEDULE.
_RULES = {
    (Job.BGSAVE, Job.SAVE): (Verdict.REFUSED, Verdict.REFUSED),
    (Job.BGSAVE, Job.BGSAVE): (Verdict.REFUSED, Verdict.REFUSED),
    (Job.BGSAVE, Job.REWRITE): (Verdict.SCHEDULED, Verdict.SCHEDULED),
    (Job.REWRITE, Job.SAVE): (Verdict.WAIT, Verdict.WAIT),
    (Job.REWRITE, Job.BGSAVE): (Verdict.REFUSED, Verdict.SCHEDULED),
    (Job.REWRITE, Job.REWRITE): (Verdict.REFUSED, Verdict.REFUSED),
}


class SaveCoordinator:
    def __init__(self) -> None:
        self.running: Job | None = None
        self.scheduled: list[Job] = []

    def request(self, job: Job, *, schedule: bool = False, defer: bool = False) -> Verdict:
        """With `defer`, the caller is in a transaction: it can neither wait nor start a job."""
        if self.running is None:
            verdict = Verdict.START
        elif self.running is Job.SAVE:
            verdict = Verdict.WAIT  # Redis, too, reads no request until a SAVE has ended.
        elif Job.TRANSFER in (self.running, job):
            verdict = Verdict.SCHEDULED if schedule or job is Job.REWRITE else Verdict.WAIT
        else:
            verdict = _RULES[self.running, job][schedule or defer]
        if defer and verdict is not Verdict.REFUSED:
            verdict = Verdict.SCHEDULED
        if verdict is Verdict.START:
            self.running = job
            self.unschedule(job)
        elif verdict is Verdict.SCHEDULED:
            self.schedule(job)
        return verdict

    def schedule(self, job: Job) -> None:
        if job not in self.scheduled:
            self.scheduled.append(job)

    def unschedule(self, job: Job) -> None:
        if job in self.scheduled:
            self.scheduled.remove(job)

    def finish(self) -> Job | None:
        """Note that the running job has ended, and return the next one that is scheduled."""
        self.running = None
        return self.scheduled[0] if self.scheduled else None


def save_is_due(points: list[list[int]], changes: int, seconds_since_save: float) -> bool:
    return any(changes >= least and seconds_since_save > seconds for seconds, least in points)


def rewrite_back_off(failures_in_a_row: int) -> float:
    """Seconds until a log that has merely grown is tried again. Each failure leaves a file."""
    return min(5 << min(failures_in_a_row - 1, 10), 3600) if failures_in_a_row else 0


def rewrite_is_due(size: int, size_after_last: int, percentage: int, least_size: int) -> bool:
    growth = size * 100 // max(size_after_last, 1) - 100
    return percentage > 0 and size > least_size and growth >= percentage
