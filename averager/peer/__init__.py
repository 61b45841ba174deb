"""A running peer: `swarm` and `exchange`, put on asyncio and gRPC."""
