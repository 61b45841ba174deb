"""How the leader starts, plans and ends rounds."""
