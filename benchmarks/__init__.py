"""Measurements of Averager beside its rivals, and the test hosts that they run on."""
