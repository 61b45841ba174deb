"""What a peer refuses to go past. All are far above real use, and docs/security.md lists them."""

# Of one contribution.
TENSORS = 100_000
DIMENSIONS = 32
TENSOR_NAME_CHARACTERS = 1024
MANIFEST_BYTES = 32 * 2**20
VALUES = 2**36  # 256 GiB as float32
WEIGHT = 1e15  # and its inverse at the least, so that the ratio of two weights fits float32

NAME_CHARACTERS = 128  # of a run, key, trainer or peer
INVITE_NAME_CHARACTERS = 40
BANDWIDTH_MBPS = (1e-3, 1e7)

# Of one swarm.
SILENCE_SECONDS = (0.2, 3600.0)
PEERS = 1024
TRAINERS = 4096
RUNS = 256
REVOCATIONS = 4096
FORECASTS = 256
ENDED_ORIGINS = 16  # that a directive lists

# Of one run.
METRICS = 32
METRIC_NAME_CHARACTERS = 64
METRIC_VALUE = 1e30  # so that a mean fits float32
CURVE_POINTS = 256
CREDITED_NAMES = 4096
CREDITED_NAME_CHARACTERS = 64
DATASETS = 8
DATASET_LENGTH = 2**48
LR_SCALE = (1e-6, 100.0)

# Of one round.
REDUCERS = 16  # so that streams grow with n, not n²
TABLES = 2048  # that the leader asks a trainer to add to a step
PROPOSALS = 16  # versions of a step's metadata
PROPOSAL_BYTES = 2 * 2**20  # of them all

# Of one peer.
TRAINERS_A_PEER = 256
KEEPERS_A_PEER = 16
OFFERS_A_PEER = 1024
OFFER_BYTES_A_PEER = 2 * 2**20  # they all go in one message
ATTEMPTS_A_PEER = 4096
STREAMS_A_CALLER = 2048
STREAMS = 16_384

COUNT = 2**62  # of rounds, terms, steps and the like
FAILURES = 2**30


def after(count: int, limit: int = COUNT) -> int:
    """The next count, capped. Without the cap, a peer that sent the limit would get others' messages refused."""
    return min(count + 1, limit)
