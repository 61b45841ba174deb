"""The data of an attempt: chunks going out, float32 sums, and means coming back. No gRPC in here."""
