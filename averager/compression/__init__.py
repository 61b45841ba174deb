"""Tensors to bytes and back, and PowerSGD's maths. Nothing here touches the network."""
