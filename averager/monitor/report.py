"""A status as plain values."""

from typing import Any

from averager.swarm.view import can_lead
from averager.v1 import peer_pb2 as pb


def status_report(status: pb.Status) -> dict[str, Any]:
    runs: dict[str, list[dict[str, Any]]] = {}
    for line in status.trainers:
        waiting = {waiting.key: waiting.reason for waiting in line.waiting}
        trainer = {
            "name": line.trainer.name,
            "peer": line.peer,
            "paused": line.trainer.paused,
            "waiting": waiting,
        }
        runs.setdefault(line.trainer.run, []).append(trainer)
    return {
        "leader": status.roster.leadership.leader.id or None,
        "peers": [
            {
                "id": peer.id,
                "name": peer.name,
                "address": peer.address or None,
                "standalone": peer.standalone,
                "outbound_only": not can_lead(peer),
                "unreachable_reason": peer.unreachable_reason or None,
            }
            for peer in status.roster.peers
        ],
        "runs": {name: {"trainers": trainers} for name, trainers in runs.items()},
        "troubles": list(status.troubles),
    }
