"""The ways from a trainer's tensors to a round's vectors and back, one file each."""
