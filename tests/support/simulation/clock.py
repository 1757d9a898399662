"""Virtual time, the only source of randomness, and the trace of what has happened."""

import heapq
import itertools
import random

from tests.support.model import START


class Clock:
    def __init__(self, seed):
        self.now, self.random, self.trace = START, random.Random(seed), []
        self._due, self._order = [], itertools.count()

    def after(self, seconds, function, *arguments):
        """Calls that are due at the same time are made in the order in which they were scheduled."""
        heapq.heappush(self._due, (self.now + seconds, next(self._order), function, arguments))

    def run_for(self, seconds):
        end = self.now + seconds
        while self._due and self._due[0][0] <= end:
            self.now, _, function, arguments = heapq.heappop(self._due)
            function(*arguments)
        self.now = end

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, who, what):
        self.trace.append(f"{self.now - START:8.3f}  {who!s:<9} {what}")
