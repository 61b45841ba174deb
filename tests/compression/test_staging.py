import numpy as np
import torch

from averager.compression.staging import Recycler

SIZE = 2**24


def test_a_large_buffer_is_used_again_only_when_nothing_can_read_it():
    recycler = Recycler()
    first = recycler.allocate(SIZE)
    first[:4] = b"mean"
    reader, address = torch.frombuffer(first[:4], dtype=torch.uint8), np.asarray(first).ctypes.data
    del first

    second = recycler.allocate(SIZE)
    second[:4] = b"next"
    assert bytes(reader) == b"mean"

    del reader
    third = recycler.allocate(SIZE)
    assert (np.asarray(third).ctypes.data, bytes(third[:4])) == (address, b"mean")


def test_a_spare_of_another_size_is_not_used():
    recycler = Recycler()
    recycler.allocate(SIZE)
    assert len(recycler.allocate(SIZE + 1)) == SIZE + 1
