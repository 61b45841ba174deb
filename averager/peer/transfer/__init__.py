"""Passes a donor's snapshot and steps on to a trainer that is catching up."""
