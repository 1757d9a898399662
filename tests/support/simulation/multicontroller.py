"""A MultiController job: a real agent on every host, with modelled trainers."""

import signal

from tests.support.simulation.agent import AgentDriver
from tests.support.simulation.invariants import Invariant, require


class MultiController:
    runtime = "MultiController"

    def __init__(self, world):
        self._world, self._hosts, self._ranks = world, {}, {}

    def start(self, host):
        self._hosts[host.pod.uid] = host
        host.program = AgentDriver(self._world, host)

    def host_at(self, address):
        return self._hosts[address.host]

    def _trainers(self):
        hosts = [host for host in self._world.cluster.hosts() if host.alive]
        return [child for host in hosts for child in host.program.children.values() if child.is_training]

    def working(self):
        """The hosts whose trainers have committed a step in their epoch, and are still at it."""
        return [trainer.host for trainer in self._trainers()]

    def size(self):
        return len(self._trainers()) / self._world.cluster.spec.shape.hosts

    def fail(self, host, kind):
        trainer = next(trainer for trainer in self._trainers() if trainer.host is host)
        match kind:
            case "crash":
                trainer.exit(-signal.SIGSEGV)
            case "link":
                trainer.lose_link("a switch has dropped the connection")
            case "hang":
                trainer.hang()

    def check_rank(self, host, directive):
        epoch, rank = directive.epoch, directive.rank
        first = self._ranks.setdefault((epoch, rank), host)
        require(first is host, Invariant.ONE_MEMBERSHIP, f"{first} and {host} are both rank {rank} of epoch {epoch}")
        in_place = rank < len(directive.slices) * directive.hosts_per_slice
        in_place &= rank % directive.hosts_per_slice == host.pod.index
        require(in_place, Invariant.ONE_MEMBERSHIP, f"{host} cannot be rank {rank} of epoch {epoch}")

    def check_world(self, directives):
        """The directives of the trainers that have started JAX together."""
        views = {(directive.epoch, directive.slices, directive.leader) for directive in directives}
        require(len(views) == 1, Invariant.ONE_MEMBERSHIP, "the ranks disagree on the members or the leader")
        ranks = [directive.rank for directive in directives]
        require(ranks == list(range(len(ranks))), Invariant.ONE_MEMBERSHIP, f"the ranks {ranks} have a gap")
