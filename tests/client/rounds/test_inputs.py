"""The odd tensors that work, and the bad input that gets a named error and changes nothing."""

import numpy as np
import pytest
import torch

import averager_client
from averager_client import Averager, AveragerError, ConfigError, NonFiniteError, TensorError
from tests.support import Swarm, average_together, filled


def packed_field():
    return np.zeros(3, dtype=[("flag", "u1"), ("value", "f4")])["value"]


def unaligned():
    return np.frombuffer(bytearray(4 * 512 + 1), np.float32, offset=1)


ODD_TENSORS = {
    "0-dim": lambda: torch.zeros(()),
    "empty": lambda: torch.zeros(0, 3),
    "transposed": lambda: torch.zeros(70, 90).T,
    "sliced": lambda: torch.zeros(100, 200)[1::2, ::3],
    "channels last": lambda: torch.zeros(64, 8, 3, 3).to(memory_format=torch.channels_last),
    "parameter": lambda: torch.nn.Parameter(torch.zeros(64, 64)),
    "float8": lambda: torch.zeros(3).to(torch.float8_e4m3fn),
    "array": lambda: np.zeros((64, 64), np.float32),
    "float16 array": lambda: np.zeros(3, np.float16),
    "0-dim array": lambda: np.zeros(()),
    "empty array": lambda: np.zeros((3, 0)),
    "Fortran array": lambda: np.zeros((64, 64), order="F"),
    "reversed array": lambda: np.zeros((64, 64))[::-1],
    "big-endian array": lambda: np.zeros(3, ">f4"),
    "0-dim big-endian array": lambda: np.zeros((), ">f8"),
    "long double array": lambda: np.zeros(3, np.longdouble),
    "packed field": packed_field,
    "unaligned array": unaligned,
}

BAD_TENSORS = {
    "int64": (torch.tensor([1]), TensorError, "dtype torch.int64"),
    "bool": (torch.tensor([True]), TensorError, "dtype torch.bool"),
    "complex": (torch.tensor([1j]), TensorError, "dtype torch.complex64"),
    "int array": (np.array([1], np.int32), TensorError, "dtype int32"),
    "no gradient": (None, TensorError, "give zeros"),
    "number": (1.5, TensorError, "found float"),
    "NumPy scalar": (np.float32(1), TensorError, "found float32"),
    "sparse": (torch.eye(2).to_sparse(), TensorError, "sparse"),
    "meta": (torch.zeros(2, device="meta"), TensorError, "meta device"),
    "expanded": (torch.zeros(1).expand(3), TensorError, "expanded"),
    "read-only array": (np.frombuffer(bytes(8)), TensorError, "read-only"),
    "nan": (torch.ones(1000).index_fill(0, torch.tensor(777), torch.nan), NonFiniteError, "holds nan"),
    "bf16 nan": (torch.tensor([1, torch.nan]).bfloat16(), NonFiniteError, "holds nan"),
    "fp16 inf": (torch.tensor([1, torch.inf]).half(), NonFiniteError, "holds inf"),
    "-inf array": (np.array([1, -np.inf]), NonFiniteError, "holds -inf"),
    "beyond float32": (np.array([1e300]), NonFiniteError, r"holds 1e\+300"),
}


@pytest.fixture(scope="module", params=["fp32", "powersgd:2"])
def pair(request):
    swarm = Swarm()
    yield swarm.trainers(2, compression=request.param)
    swarm.close()


def ramp(shape):
    """Of rank 1 as a matrix, different along both of its sides, and exact even in 8 bits where it is small."""
    rows = shape[0] if shape else 1
    return torch.outer(torch.arange(rows) % 3 + 1.0, torch.arange(np.prod(shape[1:])) % 5 + 1.0).float().view(shape)


@pytest.mark.parametrize("kind", ODD_TENSORS)
def test_an_odd_tensor_is_averaged_in_place_with_a_plain_one(pair, kind):
    odd = ODD_TENSORS[kind]()
    is_array, base = isinstance(odd, np.ndarray), ramp(odd.shape)
    with torch.no_grad():
        odd[...] = base.numpy() if is_array else base

    average_together(pair, [[odd], [plain := 3 * base]], key=kind)

    found = torch.from_numpy(odd.astype(np.float32)) if is_array else odd.detach().float()
    torch.testing.assert_close([found, plain], [2 * base, 2 * base], rtol=1e-5, atol=0)


def test_an_array_that_has_to_be_copied_is_still_written_by_a_future(pair):
    array = np.ones(3)[::-1]
    pending = pair[0].average_async([array])
    pair[1].average(filled(3))
    pending.result()
    assert array.tolist() == [2, 2, 2]


def test_tied_weights_from_an_iterator_are_averaged_once(pair):
    tensors = filled(1, 3)
    average_together(pair, [iter([tensor, tensor]) for tensor in tensors])
    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2]] * 2


def test_only_empty_tensors_still_make_a_round(solo):
    assert solo.average([torch.zeros(0)]).trainers == ("trainer0",)


@pytest.mark.parametrize("method", ["average", "average_async"])
@pytest.mark.parametrize(("bad", "error", "message"), BAD_TENSORS.values(), ids=BAD_TENSORS)
def test_a_bad_tensor_is_refused_by_name(solo, method, bad, error, message):
    fine = torch.tensor([1 / 3], dtype=torch.float64)  # any round would cut it to float32

    with pytest.raises(error, match=f"'culprit'.*{message}"):
        getattr(solo, method)({"bystander": fine, "culprit": bad})

    assert fine.item() == 1 / 3
    assert solo.average([fine]).trainers == ("trainer0",)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [([], "no tensors"), ({}, "no tensors"), (torch.nn.Linear(1, 1), "found Linear"), ({0: torch.ones(1)}, "strings")],
)
def test_what_is_no_collection_of_tensors_is_refused(solo, tensors, message):
    with pytest.raises(TensorError, match=message):
        solo.average(tensors)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(("weight", weight) for weight in [-1, np.nan, np.inf, 1e-300, 10**400, None, True, "heavy", torch.ones(2)]),
        *(("timeout", timeout) for timeout in [-1, np.nan, "soon"]),
        *(("key", key) for key in [None, 7, "k" * 1000]),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_bad_argument_is_refused_by_name(solo, argument, value):
    with pytest.raises(ConfigError, match=f"^{argument} "):
        solo.average(filled(1), **{argument: value})


@pytest.mark.parametrize("weight", [32, np.int64(32), torch.tensor(32)])
def test_a_weight_may_be_any_kind_of_number(solo, weight):
    assert solo.average(filled(1), weight=weight).total_weight == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": "bf_16"}, "Did you mean 'bf16'"),
        ({"run": ""}, "^run "),
        ({"name": 7}, "^name "),
        ({"min_trainers": 0}, "^min_trainers "),
        ({"min_trainers": 2.5}, "^min_trainers "),
        ({"patience": -1}, "^patience "),
        ({"timeout": np.nan}, "^timeout "),
        ({"bandwidth": 0}, "^bandwidth "),
        ({"insecure": "maybe"}, "^insecure "),
        ({"outbound_only": True}, "needs join"),
        ({"outbound_only": True, "listen": "127.0.0.1:0"}, "has no address"),
        ({"peer": "127.0.0.1:0"}, "^peer .* cannot be dialled"),
        ({"peer": "127.0.0.1:0", "listen": "127.0.0.1:0"}, "^listen configures an embedded peer"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_the_start(options, message):
    with pytest.raises(ConfigError, match=message):
        Averager(**options)


def test_one_except_clause_catches_every_public_error():
    public = [getattr(averager_client, name) for name in averager_client.__all__]
    errors = [value for value in public if isinstance(value, type) and issubclass(value, Exception)]
    assert errors
    assert all(issubclass(error, AveragerError) for error in errors)
