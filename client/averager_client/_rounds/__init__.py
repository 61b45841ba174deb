"""`Averager`, and a round as a trainer goes through it."""
