"""One pod, and the process in it that speaks to the operator."""

import dataclasses

from reslice.protocol import Address, Report
from tests.support.model import Pod


class Host:
    def __init__(self, uid, index, now, speaks):
        self.pod = Pod(uid, uid, index, now, unschedulable=True, blocked="no node is free")
        self.speaks = speaks
        self.report = Report(job="uid", ready=True, address=Address(host=uid, port=1))
        self.directive = None
        """The last one that reached it."""
        self.entered = None
        """The directive of the epoch that it is a member of."""
        self.snapshot = None
        self.frozen = self.dead = False
        self.exit_shows_at = None
        """Kubernetes learns of a death later than the other hosts do."""
        self.deaf_until = self.mute_until = 0.0

    @property
    def alive(self):
        return self.pod.running and not (self.frozen or self.dead)

    @property
    def at_work(self):
        return self.entered is not None and not self.report.fault and self.report.phase != "paused"

    def change(self, **changes):
        self.pod = dataclasses.replace(self.pod, **changes)

    def say(self, **changes):
        self.report = self.report.model_copy(update=changes)

    def leave(self, epoch):
        self.entered = None
        broke_off = self.report.fault is not None
        self.say(epoch=epoch, phase="idle", step=None, resumed=None, fault=None, broke_off=broke_off, ahead=False)
