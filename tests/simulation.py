"""The real hosts in one thread, with a random choice of which message arrives and which host works next."""

import itertools
import time
from collections import defaultdict, deque

from control_flow import messages
from control_flow.engine.host import Host
from control_flow.engine.records import Failure
from control_flow.messages import DRIVER
from ray_runtime.packing import pack
from ray_runtime.pipeline import compile_into
from ray_runtime.plan import Plan
from ray_runtime.shipment import BOUNDARY, install
from ray_runtime.survey import Survey
from ray_runtime.transport.codec import Codec
from ray_runtime.transport.wire import Serializer

MOST_STEPS = 2_000_000


class RestlessClock:
    """Ends a turn at random."""

    now = staticmethod(time.perf_counter)

    def __init__(self, rng):
        self.rng = rng

    due = property(lambda self: self.rng.random() < 0.05, lambda self, value: None)


class Port(Codec):
    def __init__(self, simulation, index):
        super().__init__(None)
        self.simulation, self.index = simulation, index

    def send(self, to, batch):
        self.simulation.packets += to != DRIVER and self.index != DRIVER
        for message in batch:  # one by one, so that more orders are tried
            self.simulation.mail[self.index, to].append(Serializer().encode([message]))


class Simulation:
    def __init__(self, program, rng, fuse=True):
        self.rng = rng
        self.plan, survey = Plan(fuse), Survey(fuse)
        additions = compile_into(self.plan, survey, [program])
        self.shipments = [pack(self.plan, survey, host, additions[host]) for host in self.plan.hosts]
        self.route = self.plan.routes[program.key]
        self.mail = defaultdict(deque)
        self.packets = 0
        self.driver = Port(self, DRIVER)
        self.serials, self.run_ids = itertools.count(1), itertools.count()
        self.hosts = [self._new_host(index) for index in range(len(self.plan.hosts))]
        self.in_flight = {}  # each run's arguments
        self.outcomes = {}
        self.effects = set()

    def submit(self, *args):
        run = next(self.run_ids)
        self.in_flight[run] = args
        packed = [self.driver.pack(arg) for arg in args]
        self.driver.send(self.route.host, [messages.Call(run, 0, self.route.index, packed, (), False, [[DRIVER]])])
        return run

    def cancel(self, *runs):
        for run in runs:
            self.in_flight.pop(run, None)
        ended = messages.Ended(next(self.run_ids), frozenset(self.in_flight))
        for index in range(len(self.hosts)):
            self.driver.send(index, [ended])

    def crash(self, index):
        """Some of what the host had sent still arrives. Every run in flight is ended."""
        self.hosts[index].close()
        for (sender, receiver), queue in self.mail.items():
            if index in (sender, receiver):
                for _ in range(len(queue) if receiver == index else self.rng.randint(0, len(queue))):
                    queue.pop()
        self.hosts[index] = self._new_host(index)
        self.cancel(*self.in_flight)

    def advance(self, steps=MOST_STEPS):
        """Returns whether nothing is left to do."""
        for _ in range(steps):
            choices = [pair for pair, queue in self.mail.items() if queue]
            choices += [host for host in self.hosts if host.busy or host.paused or host.has_mail]
            if not choices:
                return True
            choice = self.rng.choice(choices)
            if isinstance(choice, Host):
                if choice.paused:
                    choice.resume_paused()
                choice.step()
            else:
                self._deliver(*choice)
        return False

    def finish(self):
        assert self.advance(), "livelock"
        assert not self.in_flight, "deadlock"
        assert [host.live_frames() for host in self.hosts] == [0] * len(self.hosts)
        for host in self.hosts:
            host.close()

    def _new_host(self, index):
        place = self.plan.hosts[index].place
        host = Host(index, next(self.serials), place, Port(self, index), BOUNDARY, RestlessClock(self.rng))
        install(host, self.shipments[index], None)
        return host

    def _deliver(self, sender, receiver):
        batch = Serializer().decode(*self.mail[sender, receiver].popleft())
        if receiver != DRIVER:
            self.hosts[receiver].receive(sender, batch)
        elif isinstance(batch[0], messages.Effect):
            self.effects.add(batch[0].run)
        elif self.in_flight.pop(batch[0].run, None) is not None:
            outcome = self.driver.unpack(batch[0].failure or batch[0].values[0])
            self.outcomes[batch[0].run] = outcome.error if isinstance(outcome, Failure) else outcome
