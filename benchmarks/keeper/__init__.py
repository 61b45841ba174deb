"""What a keeper costs in time, memory and disk, and how fast it serves a newcomer."""
