"""The rules that decide which peer leads."""
