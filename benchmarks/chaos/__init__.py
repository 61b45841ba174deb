"""Real trainers in real processes, and faults to throw at them. The fault tests use the same parts."""
