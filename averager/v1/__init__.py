"""Code generated from `proto/` by `make proto`."""
