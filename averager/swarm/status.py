"""The swarm as one node sees it."""

from averager.swarm.membership.runs import Run
from averager.swarm.node import Node
from averager.swarm.planning.statistics import RunCounts
from averager.swarm.roles.leader import Leader
from averager.swarm.state.rhythm import Rhythm
from averager.wire import pb
from averager.wire.chronicle import first_that_fit

_ENDED_SHOWN_SECONDS = 1800.0


def status_of(node: Node) -> pb.Status:
    status = pb.Status(roster=pb.Roster(leadership=node.leadership, peers=node.peers.roster.values()))
    status.roster.directives.extend(node.directives.signed())
    status.failures.extend(pb.Failure(age_seconds=node.clock.now - at, reason=why) for at, why in node.outbox.failures)
    if isinstance(node.role, Leader):
        _add_leaders_knowledge(status, node, node.role)
        return status
    for trainer_id, trainer in node.member.trainers.items():
        line = status.trainers.add(trainer=trainer.info, peer=node.peers.me.id)
        for key, reason in node.reasons(trainer_id).items():
            line.waiting.add(trainer=trainer_id, key=key, reason=reason)
    for keeper in node.member.keepers.values():
        status.keepers.add(keeper=keeper.info, peer=node.peers.me.id)
    return status


def _add_leaders_knowledge(status: pb.Status, node: Node, leader: Leader) -> None:
    statistics = leader.statistics
    for peer in leader.roster.followers:
        link = status.peers.add(id=peer, share=statistics.shares.get(peer, 0.0))
        link.measured_mbps, link.saturated = leader.speeds.measured_mbps(peer), peer in leader.speeds.saturated
    for keeper in leader.keepers:
        status.keepers.add(keeper=keeper.replica, peer=keeper.host.info.id, at_head=keeper.at_head)
    present, ended = {run.name for run in leader.all_runs}, dict[str, pb.Chronicle]()
    for chronicle in node.chronicles.latest():
        if chronicle.run not in present and chronicle.idle_seconds < _ENDED_SHOWN_SECONDS:
            ended.setdefault(chronicle.run, chronicle)
    known = [each.content for run in leader.all_runs if (each := node.chronicles.of(run.name, run.head))]
    chronicles = {each.run: each for each in first_that_fit([*known, *ended.values()])}
    for name, chronicle in ended.items():
        status.ended_runs.add(
            name=name, head=chronicle.history, chronicle=chronicles.get(name), idle_seconds=chronicle.idle_seconds
        )
    busy_runs = leader.busy_runs
    for run in leader.all_runs:
        summary = status.runs.add(name=run.name, head=run.head, chronicle=chronicles.get(run.name))
        summary.is_busy = run.name in busy_runs
        if summary.is_busy and summary.chronicle.history.step > run.head.step:  # the trainers have yet to say so
            summary.head.CopyFrom(summary.chronicle.history)
        _add_run(status, summary, run, node, leader)


def _add_run(status: pb.Status, summary: pb.RunStatus, run: Run, node: Node, leader: Leader) -> None:
    statistics, names = leader.statistics, {entry.name for entry in run.entries}
    counts = statistics.runs.get(run.name) or RunCounts(Rhythm(node.clock))
    rhythm = known.rhythm if (known := node.chronicles.of(run.name, run.head)) else counts.rhythm
    if (idle_seconds := rhythm.idle_seconds) is not None:
        summary.idle_seconds = idle_seconds
        summary.is_overdue = rhythm.is_too_long(min(idle_seconds, node.clock.now - counts.able_since))
    summary.min_trainers = run.min_trainers if run.entries else 0
    summary.rounds, summary.last_round_seconds = counts.rounds, counts.last_round_seconds
    lost = statistics.lately_lost(run.name).items()
    summary.lost.extend(pb.LostTrainer(name=name, age_seconds=age) for name, age in lost if name not in names)
    for entry in run.entries:
        line = status.trainers.add(trainer=entry.trainer, peer=entry.host.info.id, waiting=leader.waiting(entry))
        line.trainer.name, line.trainer.seniority, line.at_head = entry.name, entry.standing.seniority, entry.at_head
        line.awaited_seconds = counts.awaited_seconds.get(entry.id, 0.0)
        line.recently_awaited_seconds = statistics.recently_awaited_seconds(run.name, entry.id)
        line.is_idle = rhythm.is_too_long(node.clock.now - counts.counted_at[entry.id])
        line.clipped_rounds, line.clipped = counts.clipped_rounds[entry.id], entry.id in counts.clipped
