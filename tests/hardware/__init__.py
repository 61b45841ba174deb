"""Devices, streams and matmul settings that this machine may not have."""

device = "cpu"  # where the training tests put their models and batches. `pytest --device` sets it.
