"""What a message from another process must satisfy before any state machine sees it.

Fields that this release does not know pass, since a later one may send them. They count towards the sizes. On a
control stream unknown enum values pass too, and only the offer or attempt that holds one is refused.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from averager import limits
from averager.config.address import parse_destination
from averager.errors import ConfigError, OverLimit, ProtocolError
from averager.identity import invite_of, may_speak_for, name_prefix
from averager.text import list_names
from averager.wire import pb
from averager.wire.features import needed_by, own_features
from averager.wire.formats import FORMATS, tile_of
from averager.wire.history import ORIGIN_BYTES
from averager.wire.metrics import is_usable_name
from averager.wire.vector import BLOCK, LARGEST_CHUNK, MOST_CHUNKS

M = TypeVar("M", bound=Message)

_MOST_STEP_SAMPLES = 2**44
_LONGEST_TEXT = 4096
_LARGEST_LINE_BYTES = 4096  # of what describes one peer, trainer or commit
_LARGEST_OFFER_BYTES = 2**19
_LONGEST_NAME = 2 * limits.NAME_CHARACTERS  # a name gains its invite's, and a number on a clash


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ProtocolError(f"{len(data)} bytes cannot be parsed as a {kind.__name__}") from None


def check_greeting(greeting: pb.Greeting) -> None:
    if greeting.HasField("peer"):
        _check_peer(greeting.peer)
    if greeting.HasField("leadership"):
        _check_leadership(greeting.leadership)


def check_notice(notice: pb.Notice, sender: str) -> None:
    """`sender` is the id that the stream's `Hello` gave."""
    match notice.WhichOneof("kind"):
        case "hello":
            _check_hello(notice.hello)
        case "report":
            _check_report(notice.report, sender)
        case "rival":
            _check_leadership(notice.rival)


def check_order(order: pb.Order) -> None:
    match order.WhichOneof("kind"):
        case "roster":
            _check_roster(order.roster)
        case "plan":
            _check_plan(order.plan)
        case "redirect":
            _check_leadership(order.redirect)
        case "standing":
            _at_most(len(order.standing.name + order.standing.deserted_by), 3 * _LONGEST_NAME, "characters in names")
            _check_count(order.standing.seniority)
            check_history(order.standing.tally.head)
        case "wish":
            check_state_request(order.wish)
        case "chronicle":
            check_chronicle(order.chronicle)


def check_attaching_trainer(trainer: pb.Trainer) -> None:
    """Stricter than for a report, to leave room for the fields that its peer and the leader add."""
    _check_trainer(trainer)
    _at_most(trainer.ByteSize(), _LARGEST_LINE_BYTES // 2, "bytes that describe a trainer")
    _at_most(len(trainer.name), _LONGEST_NAME - 64, "characters in a name")


def check_activity(activity: pb.Activity) -> None:
    _at_most(activity.ByteSize(), 256, "bytes in an account of activity")


def check_silence(seconds: float) -> None:
    _require(limits.SILENCE_SECONDS[0] <= seconds <= limits.SILENCE_SECONDS[1], "the silence limit is out of range")


def check_key(key: str) -> None:
    _at_most(len(key), limits.NAME_CHARACTERS, "characters in a key")


def check_training(training: pb.Training) -> None:
    _at_most(training.ByteSize(), 256, "bytes in an advertisement")
    check_history(training.history)


def check_state_request(request: pb.StateRequest) -> None:
    _at_most(request.ByteSize(), _LARGEST_LINE_BYTES, "bytes in a state request")
    _require(request.hops < 2**16, "a state request has made too many hops")


def read_directive(signed: pb.SignedDirective) -> pb.Directive:
    """It does not check the signature."""
    _at_most(signed.ByteSize(), _LARGEST_LINE_BYTES // 2, "bytes in a directive")
    directive = parse(pb.Directive, signed.directive)
    _require(0 < len(directive.run) <= limits.NAME_CHARACTERS, "a run's name is missing or too long")
    _check_count(max(directive.era, directive.rollback_step))
    _check_lr_scale(directive.controls.lr_scale)
    return directive


def check_claim(claim: pb.Claim) -> None:
    _at_most(claim.ByteSize(), 64, "bytes in a claim")
    _require(0 < claim.cursor.length <= limits.DATASET_LENGTH, "a dataset's length is out of range")


def check_chronicle(chronicle: pb.Chronicle) -> None:
    _at_most(len(chronicle.run), limits.NAME_CHARACTERS, "characters in a run's name")
    check_history(chronicle.history)
    _at_most(len(chronicle.credits), limits.CREDITED_NAMES, "names with credits")
    _at_most(max(map(len, chronicle.credits), default=0), limits.CREDITED_NAME_CHARACTERS, "characters in a name")
    _at_most(len(chronicle.curves), limits.METRICS, "curves")
    for curve in chronicle.curves:
        _check_curve(curve)
    times = chronicle.idle_seconds, chronicle.usual_seconds
    _require(all(0 <= seconds < math.inf for seconds in times), "a chronicle's times are out of range")


def check_offer(offer: pb.Offer) -> None:
    _check_offer(offer)
    _require_known(offer)


def check_plan(plan: pb.Plan) -> None:
    _check_plan(plan)
    _require_known(plan)


def check_weights(weights: Sequence[float], expected: int) -> None:
    _require(len(weights) == expected, f"expected {expected} weights, found {len(weights)}")
    for weight in weights:
        _check_amounts(weight, 0)


def check_ledger(ledger: Iterable[pb.Counted]) -> None:
    for entry in ledger:
        _at_most(entry.ByteSize(), _LARGEST_LINE_BYTES // 4, "bytes in a ledger's line")
        _check_count(entry.round)


def _require_known(message: pb.Offer | pb.Plan) -> None:
    unknown = needed_by(message).difference(own_features())
    _require(not unknown, f"this release does not know {list_names(sorted(unknown))}")


def _check_offer(offer: pb.Offer) -> None:
    _at_most(offer.ByteSize(), _LARGEST_OFFER_BYTES, "bytes in an offer")
    check_key(offer.key)
    _at_most(offer.failures, limits.FAILURES, "failures of an offer")
    if offer.state == pb.OFFER_STATE_SKIPPING:
        return
    _check_vector(offer.values, offer.exact_values, tile_of(offer.wire_dtype))
    _check_amounts(offer.weight, offer.norm)
    if offer.HasField("step"):
        _at_most(offer.weight, _MOST_STEP_SAMPLES, "samples in a step")
        check_history(offer.step.history)


def _check_plan(plan: pb.Plan) -> None:
    _at_most(len(plan.step.proposals), limits.PROPOSALS, "proposals in a step")
    _at_most(len(plan.contributions), limits.TRAINERS, "trainers in a round")
    _at_most(len(plan.shares), limits.REDUCERS, "reducers in a round")
    _at_most(max(len(plan.key), len(plan.run), len(plan.attempt)), limits.NAME_CHARACTERS, "characters in a name")
    _check_count(plan.round)
    for contribution in plan.contributions:
        _check_amounts(contribution.weight, contribution.norm)
        _at_most(contribution.ByteSize(), _LARGEST_LINE_BYTES, "bytes in a contribution's line")
        _at_most(contribution.failures, limits.FAILURES, "failures of a contribution")
        _require(0 <= contribution.factor <= 1, "a contribution's factor is out of range")
    _require(any(contribution.weight for contribution in plan.contributions), "a plan has no weight")
    _require(_is_unique([c.trainer for c in plan.contributions]), "a plan names a trainer twice")
    _check_shares(plan)
    if plan.HasField("step"):
        check_history(plan.step.history)
        check_history(plan.step.furthest)
        _check_lr_scale(plan.step.lr_scale)


def _check_lr_scale(scale: float) -> None:
    least, most = limits.LR_SCALE
    _require(scale == 0 or least <= scale <= most, f"a learning rate's scale of {scale} is out of range")


def _check_curve(curve: pb.Curve) -> None:
    _at_most(curve.ByteSize(), 32 * limits.CURVE_POINTS, "bytes in a curve")
    _at_most(len(curve.steps), limits.CURVE_POINTS, "points in a curve")
    _require(is_usable_name(curve.name), "a metric's name is missing or too long")
    _require(len(curve.steps) == len(curve.means) == len(curve.counts), "a curve's points are incomplete")
    _require(all(a < b for a, b in itertools.pairwise([0, *curve.steps])), "a curve's steps do not rise")
    _require(all(0 < count <= limits.COUNT for count in (curve.width, *curve.counts)), "a count is out of range")
    _require(all(map(math.isfinite, curve.means)), "a curve's values are not all finite")


def _check_hello(hello: pb.Hello) -> None:
    _check_peer(hello.peer)
    _at_most(hello.peer.ByteSize(), _LARGEST_LINE_BYTES // 2, "bytes that describe a peer")  # the leader adds to it
    _require(not hello.carrier or may_speak_for(hello.carrier, hello.peer.id), "a volunteer carries another's stream")
    _check_count(hello.term)
    _at_most(len(hello.plans), limits.ATTEMPTS_A_PEER, "open attempts")
    for plan in hello.plans:
        _check_plan(plan)
        _require(not plan.is_forecast, "a forecast is no open attempt")
    check_ledger(hello.ledger)
    _at_most(len(hello.furthest), limits.RUNS, "runs")
    for furthest in hello.furthest:
        _at_most(len(furthest.run), limits.NAME_CHARACTERS, "characters in a run's name")
        check_history(furthest.history)
    _at_most(len(hello.chronicles), limits.RUNS, "chronicles")
    for chronicle in hello.chronicles:
        check_chronicle(chronicle)
    _check_report(hello.report, hello.peer.id)


def _check_report(report: pb.Report, sender: str) -> None:
    _at_most(len(report.trainers), limits.TRAINERS_A_PEER, "trainers on a peer")
    _at_most(len(report.offers), limits.OFFERS_A_PEER, "offers on a peer")
    for trainer in report.trainers:
        _check_trainer(trainer)
        _require(may_speak_for(sender, trainer.id), "a volunteer's peer hosts another's trainer")
    _at_most(len(report.keepers), limits.KEEPERS_A_PEER, "keepers on a peer")
    for keeper in report.keepers:
        _check_keeper(keeper, sender)
    for offer in report.offers:
        _check_offer(offer)
    _require(_is_unique([(offer.trainer, offer.key) for offer in report.offers]), "a trainer has two offers on a key")
    for progress in report.attempts:
        _at_most(len(progress.reason), _LONGEST_TEXT, "characters in a reason")
        is_valid = all(0 <= flow.fraction <= 1 and 0 <= flow.seconds < math.inf for flow in progress.flows)
        _require(is_valid and all(norm >= 0 for norm in progress.norms), "a measurement is out of range")
    check_ledger(report.ledger)


def _check_trainer(trainer: pb.Trainer) -> None:
    _check_member(trainer)
    _at_most(len(trainer.run), limits.NAME_CHARACTERS, "characters in a run's name")
    _require(trainer.min_trainers > 0 and trainer.patience_seconds >= 0, "min_trainers or patience is out of range")
    _at_most(len(trainer.deserted_by), _LONGEST_NAME + 16, "characters in a name")
    _check_count(trainer.seniority)
    if trainer.HasField("training"):
        check_training(trainer.training)
    _at_most(len(trainer.claims), limits.DATASETS, "datasets of a trainer")
    for claim in trainer.claims:
        check_claim(claim)


def _check_keeper(keeper: pb.Keeper, sender: str) -> None:
    _at_most(keeper.ByteSize(), _LARGEST_LINE_BYTES, "bytes that describe a keeper")
    _at_most(len(keeper.run), limits.NAME_CHARACTERS, "characters in a run's name")
    _require(0 < len(keeper.id) <= limits.NAME_CHARACTERS // 2, "an id is missing or too long")
    _require(invite_of(keeper.id) == invite_of(sender), "a peer hosts another's keeper")
    check_history(keeper.history)


def _check_roster(roster: pb.Roster) -> None:
    _at_most(len(roster.peers), limits.PEERS, "peers")
    check_silence(roster.silence_seconds)
    _check_leadership(roster.leadership)
    for peer in roster.peers:
        _check_peer(peer)


def _check_leadership(leadership: pb.Leadership) -> None:
    _check_peer(leadership.leader)
    _check_count(leadership.term)


def _check_peer(peer: pb.PeerInfo) -> None:
    _check_member(peer)
    least, most = limits.BANDWIDTH_MBPS
    _require(peer.bandwidth_mbps == 0 or least <= peer.bandwidth_mbps <= most, "a bandwidth is out of range")
    _require(bool(peer.address) or peer.reachability == pb.REACHABILITY_OUTBOUND_ONLY, "a peer has no address")
    _require(not peer.address or _is_canonical(peer.address), "a peer's address is not HOST:PORT")


@functools.lru_cache(maxsize=2 * limits.PEERS)
def _is_canonical(address: str) -> bool:
    try:
        return str(parse_destination(address, "address")) == address
    except ConfigError:
        return False


def _check_member(member: pb.PeerInfo | pb.Trainer) -> None:
    _at_most(member.ByteSize(), _LARGEST_LINE_BYTES, "bytes that describe a peer or trainer")
    _at_most(len(member.name), _LONGEST_NAME, "characters in a name")
    _require(0 < len(member.id) <= limits.NAME_CHARACTERS // 2, "an id is missing or too long")
    _require(member.name.startswith(name_prefix(invite_of(member.id))), "a volunteer goes by another's name")


def _check_shares(plan: pb.Plan) -> None:
    bounds, tile = [0, *(share.stop for share in plan.shares)], tile_of(plan.result_dtype)
    spans = [(share.start, share.stop) for share in plan.shares]
    is_tiled = spans == list(itertools.pairwise(bounds)) and all(a < b and a % tile == 0 for a, b in spans)
    _require(is_tiled and _is_unique([share.peer for share in plan.shares]), "the shares do not tile the vector")
    _check_vector(bounds[-1], plan.exact_values, tile)
    is_in_range = max(bounds[-1] / MOST_CHUNKS, 1) <= plan.chunk_values <= LARGEST_CHUNK
    _require(is_in_range and plan.chunk_values % tile == 0, "the size of chunks is out of range")
    dtypes = {plan.result_dtype, *(contribution.wire_dtype for contribution in plan.contributions)}
    _require(len(set(map(tile_of, dtypes & FORMATS.keys()))) <= 1, "a plan's codecs have different tiles")


def _check_vector(values: int, exact_values: int, tile: int) -> None:
    _at_most(values, limits.VALUES, "values in a round")
    is_whole = (values - exact_values) % tile == exact_values % BLOCK == 0
    _require(is_whole and exact_values <= values, "a vector is not whole tiles")


def _check_amounts(weight: float, norm: float) -> None:
    _require(weight == 0 or 1 / limits.WEIGHT <= weight <= limits.WEIGHT, f"a weight of {weight} is out of range")
    _require(0 <= norm < math.inf, f"a norm of {norm} is out of range")


def check_history(history: pb.History) -> None:
    _check_count(max(history.samples, history.step, history.era))
    _at_most(len(history.origin), ORIGIN_BYTES, "bytes in an origin")
    _at_most(history.ByteSize(), 64, "bytes in a history")


def _check_count(number: int) -> None:
    _require(number <= limits.COUNT, f"a count of {number} is out of range")


def _is_unique(items: Sequence[object]) -> bool:
    return len(set(items)) == len(items)


def _at_most(found: float, limit: int, what: str) -> None:
    if found > limit:
        raise OverLimit(f"the limit is {limit:,} {what}, found {found:,}")


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ProtocolError(complaint)
