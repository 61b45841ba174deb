"""The benchmark of round times: `python -m benchmarks.rounds`."""
