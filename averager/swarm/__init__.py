"""Roster, succession, round planning and commit, as state machines with no I/O, no clock and no torch.

`node.Node` is the entry point. The same code runs under gRPC and under the tests' simulator.
"""
