"""A peer's own part in rounds, whatever its role: its trainers, their offers, and its open attempts."""
