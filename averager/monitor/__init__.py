"""Showing people what a swarm is doing."""
