"""The part of a replica that no gradient trains."""

from averager.replica.buffers.buffers import BufferContribution, Buffers

__all__ = ["BufferContribution", "Buffers"]
