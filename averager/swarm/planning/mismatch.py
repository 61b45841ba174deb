"""Deciding whose shapes win when a run's offers disagree, and naming the difference."""

import math

from averager.swarm.membership.runs import TrainerEntry
from averager.swarm.state import Clock, KnownPeers, Ledger
from averager.text import quoted, rank_in_words
from averager.wire import pb
from averager.wire.formats import FORMATS, tile_of
from averager.wire.manifests import ManifestBuilder, first_difference

_MANIFESTS_KEPT = 8


Signature = tuple[object, ...]


def signature(offer: pb.Offer) -> Signature:
    """All that must be equal across a round."""
    settings = offer.rank, tile_of(offer.wire_dtype), offer.reduction, offer.terms, offer.HasField("step")
    return offer.digest, offer.phase, offer.values, offer.exact_values, settings


def group_by_shapes(ledger: Ledger, ready: list[TrainerEntry], key: str) -> list[list[TrainerEntry]]:
    """Groups of offers that fit together. The first one wins: it has the most trainers that have already been in
    a round, or else the most trainers, or else the longest-standing one."""
    groups: dict[Signature, list[TrainerEntry]] = {}
    for entry in ready:
        groups.setdefault(signature(entry.offers[key]), []).append(entry)

    def precedence(group: list[TrainerEntry]) -> tuple[int, int]:
        return sum(ledger.last_round(entry.id, key) > 0 for entry in group), len(group)

    return sorted(groups.values(), key=precedence, reverse=True) if len(groups) > 1 else list(groups.values())


class Mismatches:
    """Manifests can be long, so the leader asks for one only when it has a mismatch to explain."""

    def __init__(self, clock: Clock, peers: KnownPeers) -> None:
        self._clock, self._peers = clock, peers
        self._whole: dict[bytes, list[pb.TensorSpec]] = {}
        self._arriving: dict[tuple[str, bytes], ManifestBuilder] = {}  # by peer and digest
        self._asked_at: dict[tuple[str, bytes], float] = {}

    def on_page(self, peer: str, page: pb.ManifestPage) -> None:
        request = peer, page.digest
        if request not in self._asked_at:
            return
        manifest = self._arriving.setdefault(request, ManifestBuilder())
        manifest.add(page)
        if page.last:
            self._whole[page.digest] = self._arriving.pop(request).specs
            del self._asked_at[request]
            if len(self._whole) > _MANIFESTS_KEPT:
                del self._whole[next(iter(self._whole))]

    def forget_manifests(self) -> None:
        """Any that are still needed are asked for again."""
        self._whole.clear()

    def explain(self, reference: TrainerEntry, odd: TrainerEntry, key: str) -> str | None:
        """The refusal's text, once the manifests that it needs have arrived."""
        expected, found = reference.offers[key], odd.offers[key]
        run, name = quoted(reference.trainer.run), quoted(reference.name)
        lead = f"This trainer does not fit run {run} as trainer {name} has it"
        if expected.rank != found.rank:
            return (
                f"{lead}: it uses {rank_in_words(found.rank)} here, and {rank_in_words(expected.rank)} there. "
                "Give every trainer the same PowerSGD rank, or none of them PowerSGD."
            )
        if tile_of(expected.wire_dtype) != tile_of(found.wire_dtype):
            here, there = (FORMATS[offer.wire_dtype].name for offer in (found, expected))
            return f"{lead}: it uses {here} here, and {there} there. Give every trainer topk, or none of them."
        for here, there in (_reduction(found), _reduction(expected)), (repr(found.terms), repr(expected.terms)):
            if here != there:
                return f"{lead}: it has {here} here, and {there} there. Make them equal."
        if expected.digest == found.digest:
            return f"{lead}: it lays out the same tensors in another way. Use the same release."
        theirs, ours = self._fetch(reference, expected.digest), self._fetch(odd, found.digest)
        if theirs is None or ours is None:
            return None
        return f"{lead}: {first_difference(theirs, ours)}. Use the same model, or another run."

    def _fetch(self, entry: TrainerEntry, digest: bytes) -> list[pb.TensorSpec] | None:
        if digest not in self._whole:
            request = entry.host.info.id, digest
            # The offer may have been withdrawn just as the question arrived, and made again since.
            if self._clock.reached(self._asked_at.get(request, -math.inf) + self._clock.silence_seconds):
                self._asked_at = {asked: at for asked, at in self._asked_at.items() if asked[0] in self._peers.roster}
                self._arriving = {asked: part for asked, part in self._arriving.items() if asked in self._asked_at}
                self._asked_at[request] = self._clock.now
                if request not in self._arriving:
                    entry.host.send(pb.Order(describe=digest))
        return self._whole.get(digest)


def _reduction(offer: pb.Offer) -> str:
    return f"reduction={pb.Reduction.Name(offer.reduction).removeprefix('REDUCTION_').lower()!r}"
