"""gRPC made safe to use: channels, servers, TLS, and streams with one way to fail."""

import os

# gRPC reads these when the process makes its first channel or server.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # else a DataLoader worker forked during a call may abort
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # gRPC's own skips the system's name service, and so mDNS
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
