"""Finds a replica's parameters and buffers in an `nn.Module`."""
