"""A storm for a kept run: keepers die too, and at times every trainer is dead."""
