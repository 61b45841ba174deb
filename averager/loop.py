"""The event loop that peers run on."""

import asyncio


def new_event_loop() -> asyncio.AbstractEventLoop:
    """uvloop where there is one. No policy is installed, so the process's other loops stay as they are."""
    try:
        import uvloop
    except ImportError:
        return asyncio.SelectorEventLoop()  # gRPC cannot use Windows' default loop
    return uvloop.new_event_loop()
