"""The swarm as one node sees it."""

from averager.swarm.leader import Leader
from averager.swarm.node import Node
from averager.v1 import peer_pb2 as pb
from averager.v1 import swarm_pb2


def status_of(node: Node) -> pb.Status:
    view = node.view
    status = pb.Status(roster=swarm_pb2.Roster(leadership=view.leadership, peers=view.roster.values()))
    if isinstance(node.role, Leader):
        for entry in (entry for run in node.role.runs.values() for entry in run.entries):
            line = status.trainers.add(trainer=entry.trainer, peer=entry.host.info.id)
            line.trainer.name, line.trainer.seniority = entry.name, entry.standing.seniority
            line.waiting.extend(node.role.waiting(entry))
    else:
        for trainer in node.member.trainers.values():
            line = status.trainers.add(trainer=trainer, peer=view.me.id)
            for key, reason in node.reasons(trainer.id).items():
                line.waiting.add(trainer=trainer.id, key=key, reason=reason)
    return status
