"""gRPC made safe to use: channels, servers, TLS, and streams with one way to fail."""

import os

# Both are read when the first channel or server is made. With fork support on, a DataLoader worker that is
# forked while a call is open may abort.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
