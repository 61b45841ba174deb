"""The three roles of a peer: seeking a leader, following one, and leading."""
