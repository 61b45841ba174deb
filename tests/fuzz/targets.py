"""Each target takes any bytes. It may return or raise an `AveragerError`, and anything else is a bug."""

import base64
import hashlib
import tempfile
import zlib
from pathlib import Path

import torch

from averager.compression.chunks import Encoded, decode, encode
from averager.config.address import parse_address, parse_join
from averager.config.sources import serve_settings
from averager.errors import AveragerError
from averager.replica.documents import Document, Reader
from averager.security.authority import Authority
from averager.security.invites import Directions, read_directions, read_invite, write_invite
from averager.transport.frames import pack, unpack
from averager.v1 import swarm_pb2 as pb
from averager.v1.peer_pb2 import Upload
from averager.v1.tensor_pb2 import (
    DTYPE_FLOAT16,
    DTYPE_FLOAT32,
    DTYPE_INT8,
    DTYPE_TOPK_3,
    DTYPE_TOPK_12,
    ManifestPage,
    TensorSpec,
)
from averager.v1.training_pb2 import Chronicle
from averager.wire.changes import changed_plan
from averager.wire.checks import check_chronicle, check_notice, check_order, parse
from averager.wire.chronicle import add_step, merged
from averager.wire.formats import FORMATS
from averager.wire.manifests import ManifestBuilder, digest_of, first_difference
from averager.wire.step_metadata import StepMetadata, with_metadata_chosen
from tests.support import SECRET, noise


def chunk(data):
    """The hand-written frame reader must agree with protobuf's."""
    found, _ = unpack(Upload, data)
    expected = Upload.FromString(data).chunk
    assert found == Encoded(expected.offset, expected.dtype, expected.values, expected.scales)
    assert decode(found).isfinite().all()


def sparse_tiles(data):
    """With sizes that fit, so that the positions are reached. What passes must be one value for each position."""
    format = FORMATS[DTYPE_TOPK_12 if len(data) > 300 else DTYPE_TOPK_3]
    tiles = len(data) // format.value_bytes
    magnitudes = torch.ones(2 * tiles).numpy().tobytes()
    values = decode(Encoded.checked(0, format.dtype, data[: tiles * format.value_bytes], magnitudes))
    assert decode(encode(values, format.dtype)).equal(values)


def manifest(data):
    assembly = ManifestBuilder()
    assembly.add(parse(ManifestPage, data))
    assert digest_of(assembly.specs)
    assert first_difference(assembly.specs, [_SPEC])


def notice(data):
    check_notice(parse(pb.Notice, data), "sender")


def order(data):
    check_order(parse(pb.Order, data))


def plan_change(data):
    """Compressed soundly, or little would get past zlib."""
    change = pb.PlanChange(plan={"chunk_values": 256, "result_dtype": DTYPE_INT8}, contributions=zlib.compress(data))
    check_order(pb.Order(plan=changed_plan(_PLAN, change)))


def chronicle(data):
    """One that passes must still pass after a step, or the peer that hands it on would be shut out."""
    check_chronicle(learnt := parse(Chronicle, data))
    plan = pb.Plan(contributions=_PLAN.contributions, step={"history": learnt.history, "metrics": learnt.metrics})
    add_step(known := merged(Chronicle(), learnt), plan)
    try:
        check_chronicle(known)
    except AveragerError as error:
        raise AssertionError(error) from None


def step_metadata(data):
    proposals = [{"metadata": metadata, "votes": 1} for metadata in (data, *EXAMPLES[step_metadata])]
    plan = pb.Plan(step={"proposals": proposals}, reduction=pb.REDUCTION_MEDIAN)
    assert with_metadata_chosen(plan).step.note in (data, *EXAMPLES[step_metadata])


def snapshot(data):
    """With a hash that fits, or little would get past it."""
    parts = [[data + hashlib.sha256(data).digest()], []]
    Reader(lambda: parts.pop(0), largest_bytes=2**20).read()


def invite(data):
    """With a checksum that fits, likewise."""
    text = base64.urlsafe_b64encode(data + hashlib.sha256(data).digest()[:4]).decode().rstrip("=")
    credentials = read_invite(f"averager-invite-1.{text}")
    assert credentials.in_pem()
    parse_join(read_directions(f"averager-invite-1.{text}").join)
    assert credentials.why_expired() is None or credentials.invite
    assert not credentials.is_genuine(pb.Revocation(name="x", signature=data[:70]))


def address(data):
    for parsed in parse_join(data.decode(errors="surrogateescape")):
        assert parse_address(str(parsed)) == parsed


def config(data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "averager.toml")).write_bytes(data)
        serve_settings(str(path), secret_file=str(_secret_in(folder)))


def _secret_in(folder):
    """It outranks the config's, so that no made-up path is ever read."""
    (path := Path(folder, "secret")).write_text(SECRET)
    return path


_SPEC = TensorSpec(name="weight", shape=[3, 4], source_dtype=DTYPE_FLOAT32, wire_dtype=DTYPE_FLOAT16)
_PEER = pb.PeerInfo(id="sender", name="lab", address="lab:7700")
_PLAN = pb.Plan(
    contributions=[pb.Contribution(trainer="t", peer="sender", weight=1, wire_dtype=DTYPE_INT8)],
    shares=[pb.Share(peer="sender", stop=512)],
    chunk_values=256,
    result_dtype=DTYPE_INT8,
)
_REPORT = pb.Report(
    trainers=[pb.Trainer(id="t", min_trainers=2)], offers=[pb.Offer(trainer="t", values=256, wire_dtype=DTYPE_INT8)]
)
_TREE = {"weights": {"w": torch.ones(2, 3)}, "id": b"id", "groups": [(1.5, None, "text")]}
_SPARSE = torch.cat([noise(4096), torch.eye(64).flatten()])  # a full tile, and one with room to spare
_TOKEN = write_invite(Authority(SECRET).invite("ada"), Directions("lab:7700", "run"))

# Sound inputs to start from.
EXAMPLES = {
    chunk: [pack(Upload(), encode(noise(format.tile), dtype)) for dtype, format in FORMATS.items()],
    sparse_tiles: [bytes(encode(_SPARSE, DTYPE_TOPK_3).values), bytes(encode(_SPARSE[:4096], DTYPE_TOPK_12).values)],
    manifest: [ManifestPage(digest=b"digest", tensors=[_SPEC, _SPEC], last=True).SerializeToString()],
    notice: [pb.Notice(hello=pb.Hello(peer=_PEER, plans=[_PLAN], report=_REPORT)).SerializeToString()],
    order: [
        pb.Order(plan=_PLAN).SerializeToString(),
        pb.Order(roster={"leadership": {"leader": _PEER}, "peers": [_PEER], "silence_seconds": 5}).SerializeToString(),
    ],
    plan_change: [
        pb.ContributionChanges(amended=[0], amounts=[{"weight": 2, "wire_dtype": DTYPE_INT8}]).SerializeToString(),
        pb.ContributionChanges(dropped=[0], added=_PLAN.contributions).SerializeToString(),
    ],
    chronicle: [
        Chronicle(
            history={"step": 4, "samples": 9},
            metrics=[{"name": "loss", "mean": 2, "samples": 3}],
            curves=[{"name": "loss", "width": 2, "steps": [2, 4], "means": [3, 2], "counts": [2, 1]}],
            credits={"ada": 9},
            cursors=[{"length": 10, "position": 12, "seed": 1}],
        ).SerializeToString()
    ],
    step_metadata: [StepMetadata({"groups": [{"lr": 0.1}]}, {}, sketch=[1, 2, 3], frozen=[0, 0, 0]).encode()],
    snapshot: [b"".join(Document(_TREE).pieces(1024))[:-32]],
    invite: [base64.urlsafe_b64decode(_TOKEN.partition(".")[2] + "==")[:-4]],
    address: [b"lab.example.org:7700, [::1]:80,10.0.0.1", b"[fe80::1%eth0]:1"],
    config: [b'version = 1\nlisten = "127.0.0.1:0"\njoin = ["a", "b:1"]\nmemory = "8GB"\nsilence = 2.5\nname = "x"\n'],
}
