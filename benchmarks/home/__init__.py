"""Training over home links: how busy a GPU stays, what it uploads, and what the model learns."""
