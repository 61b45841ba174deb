"""Every message of the protocol in one namespace, with plain names for those that were released under obscure ones."""

# ruff: noqa: F403, F405

from typing import TypeAlias

from averager.v1.peer_pb2 import *
from averager.v1.swarm_pb2 import *
from averager.v1.tensor_pb2 import *
from averager.v1.trainer_pb2 import *
from averager.v1.training_pb2 import *

HeadStatus = Tally
StateRequest = Wish
StateChunk = Parcel
WireDtype: TypeAlias = Dtype.ValueType
