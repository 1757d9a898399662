"""What each pod is told, given a stored status."""

from collections.abc import Mapping
from dataclasses import dataclass

from reslice.protocol import Directive
from reslice_operator.api.status import Status
from reslice_operator.plan import drain
from reslice_operator.plan.situation import Situation


@dataclass(frozen=True)
class Orders:
    """One job's directives, with the part that all pods share kept once."""

    common: Directive | None
    """None while the leader's address is unknown, as it is just after a restart of the operator."""
    epoch: int
    ranks: Mapping[str, int]
    holders: frozenset[str]
    admitted: frozenset[str]
    """The pods of slices that have not ended."""
    dropped: frozenset[str]
    """Pods that will never be admitted again. A pod in neither set may simply be too new."""

    def for_pod(self, uid: str) -> Directive | None:
        rank = self.ranks.get(uid)
        personal = {"rank": rank, "holds_state": uid in self.holders} | ({} if rank == 0 else {"donors": ()})
        return self.common and self.common.model_copy(update=personal)


def orders(situation: Situation, status: Status) -> Orders:
    control, spec = status.control, situation.spec
    members = situation.speakers(status, control.members)
    holding = [record.name for record in status.slices if record.alive and record.holds_state]
    donors = [] if spec.on_pathways else situation.speakers(status, sorted({*holding} - {*control.members}))
    addresses = [pod.heard and pod.heard.report.address for pod in members[:1] + donors]
    indexes = {record.name: record.index for record in status.slices}
    common = Directive(
        epoch=status.epoch,
        ended=status.finished,
        succeeded=status.phase == "Succeeded",
        deadlines=situation.deadlines,
        slices=() if status.finished else tuple(indexes[name] for name in control.members),
        sizes=situation.sizes(status),
        hosts_per_slice=spec.shape.hosts,
        leader=addresses[0] if members else None,
        donors=tuple(address for address in addresses[1:] if address) if members else (),
        graceful=bool(control.handover),
        save=control.saving,
        draining=drain.size(status),
        resizing_since=control.resize.epoch if spec.on_pathways and control.resize else None,
        reached=status.reached_step,
        checkpoint_step=status.checkpoint.step if status.checkpoint else 0,
        ceiling=control.ceiling,
        rollback_epoch=control.rollback_epoch or 0,
    )
    complete = status.finished or spec.on_pathways or all(addresses)

    current = [record.name for record in status.slices if status.finished or not record.ended]
    ended = [] if spec.on_pathways else [record.name for record in status.slices if record.ended]
    pods = [situation.head(status)] if spec.on_pathways else situation.speakers(status, current)
    admitted = {pod.uid for pod in pods if pod}
    dropped = {pod.uid for pod in situation.speakers(status, ended)}
    dropped |= {pod.uid for pod in situation.leaving}
    return Orders(
        common=common if complete else None,
        epoch=status.epoch,
        ranks={pod.uid: rank for rank, pod in enumerate(members)},
        holders=frozenset(pod.uid for pod in situation.speakers(status, holding)),
        admitted=frozenset(admitted),
        dropped=frozenset(dropped - admitted),
    )
