"""The peers' network links: their speeds, the shares that suit them, and penalties for those that fail."""
