"""The processes of one trainer: the ranks of a `torch.distributed` group."""
