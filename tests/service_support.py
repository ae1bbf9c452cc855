"""Workers that are threads, for tests of the service and the server. A candidate's text is Python, which they run.

It can use `hold(name)`, which waits for `crew.release(name)` or an interruption, and change `row`.
"""

import threading
from collections import Counter, deque

from audit.stand_in import SETTINGS, until

from kernelvet.audit.crew import Lost, Unavailable
from kernelvet.audit.row import identity
from kernelvet.report.model import GateResult, Report
from kernelvet.service.standing import Service

PASSED = Report(
    verdict="pass",
    reference="<reference>",
    candidate="<candidate>",
    device="cpu",
    seed=1,
    seconds=0.1,
    coverage=1.0,
    gates={"CMP-01": GateResult(status="pass", version=1, probes=3)},
)


class Worker:
    def __init__(self, crew):
        self.crew, self.place, self.remark, self.live = crew, "", "", False

    def start(self):
        self.crew.starts += 1
        if self.crew.broken or self.crew.closed:
            raise Unavailable("no driver")
        self.live = True

    def judge(self, item, earlier, alone):
        if not self.live:
            raise Lost("had been ended")
        self.crew.calls.append(item.id)
        names = {"hold": self.hold, "Lost": Lost, "Unavailable": Unavailable, "alone": alone, "item": item}
        names |= {"row": identity(item) | PASSED.to_dict(), "crew": self.crew}
        try:
            exec(item.candidate, names)
        except (Lost, Unavailable):
            self.live = False
            raise
        return names["row"]

    def hold(self, name="ever"):
        with self.crew.changed:
            self.crew.holding[name] += 1
            self.crew.changed.wait_for(lambda: name in self.crew.released or not self.live)
            self.crew.holding[name] -= 1
        if not self.live:
            raise Lost("was ended")

    def rest(self):
        with self.crew.changed:
            self.live = False
            self.crew.changed.notify_all()

    interrupt = rest


class Crew:
    def __init__(self, count=1, broken=False):
        self.all, self.broken, self.closed, self.starts = [Worker(self) for _ in range(count)], broken, False, 0
        self.calls, self.holding, self.released = deque(maxlen=1000), Counter(), set()
        self.changed = threading.Condition()

    def has_gpu(self):
        return False

    def workers(self, settings, jobs, readable):
        return self.all

    def held(self, name="ever", count=1):
        until(lambda: self.holding[name] == count, 60)

    def release(self, name):
        with self.changed:
            self.released.add(name)
            self.changed.notify_all()

    def close(self):
        self.closed = True
        for worker in self.all:
            worker.rest()


def service_of(crew):
    return Service(crew, SETTINGS)
