"""A trainer's side of its peer, embedded or remote. No other part of the client imports `averager.peer`."""
