"""Channel and server options. gRPC ignores a misspelt one silently."""

_KEEPALIVE = [
    # Liveness is the protocol's own heartbeats. Pings only keep NAT mappings open and reap dead connections,
    # and with a shorter timeout they would kill healthy slow transfers.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]

CHANNEL = [
    *_KEEPALIVE,
    ("grpc.use_local_subchannel_pool", 1),  # else heartbeats share a connection with chunks, and queue behind them
    ("grpc.enable_retries", 0),  # else every sent message is kept for a replay
    ("grpc.max_reconnect_backoff_ms", 2_000),
]

SERVER = [
    *_KEEPALIVE,
    ("grpc.so_reuseport", 0),  # else two servers share a port without an error
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # else idle trainers get `too_many_pings`
]
