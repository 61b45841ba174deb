"""Who is in the swarm: joining it, and the leader's lists of peers and trainers."""
