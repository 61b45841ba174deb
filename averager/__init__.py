"""The peer service and the `averager` command.

Nothing in this package is a public Python API: training loops import `averager_client`.
"""

__version__ = "0.1.0"
