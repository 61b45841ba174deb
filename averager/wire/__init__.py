"""The protocol's messages: how incoming ones are checked, and what both ends compute from them. No I/O, no torch."""
