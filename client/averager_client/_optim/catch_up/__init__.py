"""Both ends of catching up: the trainer that is behind, and its donor."""
