"""The swarm as one node sees it."""

from averager.swarm.node import Node
from averager.swarm.roles.leader import Leader
from averager.wire import pb


def status_of(node: Node) -> pb.Status:
    status = pb.Status(roster=pb.Roster(leadership=node.leadership, peers=node.peers.roster.values()))
    status.roster.directives.extend(node.directives.signed())
    status.failures.extend(pb.Failure(age_seconds=node.clock.now - at, reason=why) for at, why in node.outbox.failures)
    if isinstance(node.role, Leader):
        _add_leaders_knowledge(status, node.role)
        return status
    for trainer_id, trainer in node.member.trainers.items():
        line = status.trainers.add(trainer=trainer.info, peer=node.peers.me.id)
        for key, reason in node.reasons(trainer_id).items():
            line.waiting.add(trainer=trainer_id, key=key, reason=reason)
    for keeper in node.member.keepers.values():
        status.keepers.add(keeper=keeper.info, peer=node.peers.me.id)
    return status


def _add_leaders_knowledge(status: pb.Status, leader: Leader) -> None:
    statistics = leader.statistics
    for peer in leader.roster.followers:
        link = status.peers.add(id=peer, share=statistics.shares.get(peer, 0.0))
        link.measured_mbps, link.saturated = leader.speeds.measured_mbps(peer), peer in leader.speeds.saturated
    for keeper in leader.keepers:
        status.keepers.add(keeper=keeper.replica, peer=keeper.host.info.id, at_head=keeper.at_head)
    for run in leader.runs.values():
        counts = statistics.runs[run.name]
        summary = status.runs.add(name=run.name, min_trainers=run.min_trainers)
        summary.rounds, summary.last_round_seconds = counts.rounds, counts.last_round_seconds
        for entry in run.entries:
            line = status.trainers.add(trainer=entry.trainer, peer=entry.host.info.id, waiting=leader.waiting(entry))
            line.trainer.name, line.trainer.seniority = entry.name, entry.standing.seniority
            line.at_head = entry.at_head
            line.awaited_seconds = counts.awaited_seconds.get(entry.id, 0.0)
            line.clipped_rounds, line.clipped = counts.clipped_rounds[entry.id], entry.id in counts.clipped
