"""Processes, threads and time.

Each simulated thread is a real one, but only the holder of the baton runs. It may lose the baton
at any system call, and the seed alone decides who gets it next. Time passes only by the cost of
calls, or in one jump when everybody waits.

A killed process's threads never get the baton again, so none of its `finally` blocks run. They
cannot be cleaned up either, which is why each seed runs in a fork of its own.
"""

import hashlib
import itertools
import math
import random
import signal
import threading
import traceback
from collections import Counter

LONGEST_STALL = 0.02  # seconds
_SHORTEST_STALL = 0.00001
_FIRST_PID = 5_000_000  # above every real one, so that /proc knows none of them


class Process:
    def __init__(self, pid, name, parent):
        self.pid = pid
        self.name = name
        self.parent = parent
        self.descriptors = {}
        self.on_signal = {}
        self.stall_chance = 0.0  # at each call, beyond the kernel's
        self.returncode = None
        self.killer = None  # the process that sent it a deadly signal

    @property
    def is_alive(self):
        return self.returncode is None


class Thread:
    def __init__(self, process):
        self.process = process
        self.baton = threading.Lock()
        self.baton.acquire()
        self.condition = None  # it may run once this holds, or else at the deadline
        self.deadline = 0.0
        self.is_preemptible = process.parent is not None

    def is_ready(self, now):
        return self.deadline <= now or (self.condition is not None and self.condition())


class Kernel:
    def __init__(self):
        self.random = random.Random(0)
        self.now = 0.0
        self.call_cost = 0.00001
        self.stall_chance = 0.0  # at each call, that the caller loses the processor for a while
        self.tester = Process(_FIRST_PID, "test", None)  # it runs the scenario and the clients
        self.processes = [self.tester]
        self.current = Thread(self.tester)
        self.on_exit = lambda process: None
        self.trace = []
        self.seen = Counter()  # how often each thing of interest happened
        self.failure = None
        self._digest = hashlib.sha256()
        self._threads = []
        self._pids = itertools.count(_FIRST_PID + 1)
        self._trap = None
        self._ended = threading.Event()

    @property
    def process(self):
        return self.current.process

    # The run

    def run(self, seed, main):
        """Called from outside. It returns when `main` does, or at the first failure."""
        self.random.seed(seed)

        def run_to_end():
            main()
            self._end()

        self.current = self.start_thread(run_to_end)
        self.current.baton.release()
        self._ended.wait()

    def fail(self, failure):
        self.failure = failure
        self._end()

    def note(self, text):
        self.trace.append(f"{self.now:10.6f} {self.process.name:10} {text}")

    def digest(self):
        """Equal for two runs only if they made the same calls at the same times."""
        return self._digest.hexdigest()[:16]

    # Processes and threads

    def start_thread(self, main, process=None):
        thread = Thread(process or self.process)

        def run():
            thread.baton.acquire()
            try:
                main()
            except BaseException:
                self.fail(f"in {thread.process.name}: {traceback.format_exc()}")
            self._threads.remove(thread)
            self._switch_to(self._next(), is_last_act=True)

        self._threads.append(thread)
        threading.Thread(target=run, daemon=True).start()
        return thread

    def start_process(self, main, name="child"):
        """`main` returns the exit status."""
        process = Process(next(self._pids), name, self.process)
        self.processes.append(process)
        self.start_thread(lambda: self.exit(main()), process)
        return process

    def by_pid(self, pid):
        return self.processes[pid - _FIRST_PID]

    def kill(self, process, number=signal.SIGKILL):
        if number in process.on_signal:
            process.on_signal[number](number)
        elif process.is_alive:
            process.killer = self.process
            self._end_process(process, -number)

    def exit(self, status):
        self._end_process(self.process, status)
        self._switch_to(self._next())

    def is_idle(self):
        """Whether all of the server's threads wait for something that has yet to happen."""
        return all(
            thread.condition is not None and not thread.is_ready(self.now)
            for thread in self._threads
            if thread.process is not self.tester
        )

    # Scheduling

    def call(self, name):
        """Every system call starts here. Anything may happen before this returns."""
        thread = self.current
        if not thread.is_preemptible:
            return
        self.now += self.call_cost
        self._digest.update(f"{thread.process.pid} {name} {self.now}".encode())
        if self._trap is not None and self._trap(name):
            return
        if self.random.random() < self.stall_chance + thread.process.stall_chance:
            self.sleep(self.between(_SHORTEST_STALL, LONGEST_STALL))

    def wait(self, condition, timeout=math.inf):
        """Let others run until the condition holds. False if the time ran out first."""
        thread = self.current
        thread.condition, thread.deadline = condition, self.now + timeout
        self._switch_to(self._next())
        thread.condition, thread.deadline = None, 0.0
        return condition is not None and bool(condition())

    def sleep(self, seconds):
        self.wait(None, seconds)

    def catch(self, matches, timeout):
        """Wait for a call that `matches(name)`, and return its process before it is carried out."""
        catcher = self.current
        caught = []

        def trap(name):
            if not matches(name):
                return False
            self.note(f"is about to {name}")
            caught.append(self.process)
            self._switch_to(catcher)
            return True

        self._trap = trap
        self.sleep(timeout)
        self._trap = None
        return caught[0] if caught else None

    def between(self, least, most):
        """A random amount, with each order of magnitude as likely as the others."""
        return least * (most / least) ** self.random.random()

    def _next(self):
        while not (ready := [thread for thread in self._threads if thread.is_ready(self.now)]):
            self.now = min(thread.deadline for thread in self._threads)
        return self.random.choice(ready)

    def _switch_to(self, thread, is_last_act=False):
        previous, self.current = self.current, thread
        if thread is not previous:
            thread.baton.release()
            if not is_last_act:
                previous.baton.acquire()

    def _end_process(self, process, returncode):
        process.returncode = returncode
        process.on_signal.clear()
        self._threads = [thread for thread in self._threads if thread.process is not process]
        while process.descriptors:
            process.descriptors.popitem()[1].release()
        self.note(f"{process.name} has ended with status {returncode}")
        self.on_exit(process)
        for child in self.processes:
            if child.parent is process:
                self.kill(child)  # the server's children all ask for PR_SET_PDEATHSIG

    def _end(self):
        self._ended.set()
        self.current.baton.acquire()


kernel = Kernel()
