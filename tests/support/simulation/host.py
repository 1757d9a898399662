"""One pod, and the processes in it. Nothing runs on a host while it is frozen, or after it has died."""

import dataclasses

from reslice_operator.backends.kubernetes.views import Pod


class Host:
    def __init__(self, clock, uid, index, changed):
        self.clock, self._changed = clock, changed
        self.pod = Pod(uid, uid, index=index, created=clock.now, unschedulable=True, blocked="no node is free")
        self.program = self.link = None
        """The agent or the Pathways head, and its link to the operator. A Pathways worker has neither."""
        self.snapshots = []
        self.last_run = 0
        """The last run that this host took part in."""
        self.given_up = False
        """The operator has dropped it, or it did not answer a leader in time."""
        self.is_replacement = False
        """Its Job created it in place of a pod that had gone."""
        self.frozen = self.dead = False
        self._held = []

    def __str__(self):
        return self.pod.uid

    @property
    def alive(self):
        return self.pod.running and not (self.frozen or self.dead)

    def change(self, **changes):
        self.pod = dataclasses.replace(self.pod, **changes)
        self._changed()

    def after(self, seconds, function, *arguments):
        self.clock.after(seconds, self.once_awake, self._unless_dead, function, arguments)

    def _unless_dead(self, function, arguments):
        if not self.dead:
            function(*arguments)

    def once_awake(self, function, *arguments):
        """Also makes the call if the host is dead, so that a peer can be refused."""
        if self.frozen:
            self._held.append((function, arguments))
        else:
            function(*arguments)

    def thaw(self):
        held, self._held, self.frozen = self._held, [], False
        for function, arguments in held:
            function(*arguments)

    def die(self):
        if not self.dead:
            self.dead = True
            if self.program:
                self.program.on_death()
            self.thaw()


class Thread:
    """Runs a generator on a host. It yields seconds to sleep, or a function that takes a callback for its result."""

    def __init__(self, host, body):
        self._host, self._body = host, body
        host.after(0, self._resume)

    def stop(self):
        self._body = None

    def _resume(self, result=None):
        if self._body is None:
            return
        try:
            awaited = self._body.throw(result) if isinstance(result, Exception) else self._body.send(result)
        except StopIteration:
            return
        if callable(awaited):
            awaited(lambda result: self._host.after(self._host.clock.random.uniform(0, 0.02), self._resume, result))
        else:
            self._host.after(awaited, self._resume)
