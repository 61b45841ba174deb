"""Whole training runs on slow links: time and bytes to a held-out loss, and the optimizers' memory."""
