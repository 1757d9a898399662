"""The checks of a sound host, for the real `Checker` to run. Only a meeting with a host that has stopped fails."""

from reslice._host.checks.running import found
from reslice.protocol import Address


class TimedCheck:
    def __init__(self, clock, name, outcome):
        self._clock, self._name, self._outcome = clock, name, outcome
        self._ends_at = clock.now + clock.random.uniform(0, 0.3)
        self.is_running = True

    def poll(self):
        self.is_running = self._clock.now < self._ends_at
        return None if self.is_running else found(self._name, self._outcome())

    def stop(self):
        self.is_running = False


class Suite:
    def __init__(self, world, host):
        self._world, self._on_devices = world, None
        self.address = Address(host=host.pod.uid, port=2)

    @property
    def holds_devices(self):
        return self._on_devices is not None and self._on_devices.is_running

    def own_checks(self, _directive, _order):
        self._on_devices = TimedCheck(self._world.clock, "devices", lambda: True)
        yield self._on_devices

    def meeting(self, _directive, _order, meeting):
        peer = self._world.workload.host_at(Address(host=meeting.peer, port=2))
        check = TimedCheck(self._world.clock, "collective", lambda: peer.alive)
        self._on_devices = check if meeting.on_devices else None
        yield check
