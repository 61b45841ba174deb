"""A client learns how its call ended, even if it was writing at that moment."""

import asyncio
from contextlib import suppress

import grpc
import pytest

from averager.tasks import new_event_loop
from averager.transport.dialer import Dialer
from averager.transport.streams import CRASHED, Call, StreamClosed

CALLS = 40  # gRPC itself reports the wrong status for most of them, in either of two orders of events


async def write_until_closed(call):
    with suppress(StreamClosed):
        while True:
            await call.send(b"more")


async def ending_of(call):
    writer = asyncio.create_task(write_until_closed(call))
    try:
        while await call.receive_bytes() is not None:
            pass
    except StreamClosed as error:
        return error.code, str(error)
    finally:
        await writer


async def endings_of_calls(answers, status):
    async def handle(_, context):
        await context.read()
        for answer in answers:
            await context.write(answer)
        if status:
            await context.abort(*status)

    methods = {"End": grpc.stream_stream_rpc_method_handler(handle)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("averager.v1.Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with Dialer(None).channel(f"127.0.0.1:{port}") as channel:
            return {await ending_of(Call(channel, "Test/End")) for _ in range(CALLS)}
    finally:
        await server.stop(None)


@pytest.mark.parametrize("answers", [[], [b"answer"]], ids=["at once", "after an answer"])
@pytest.mark.parametrize("status", [None, (CRASHED, "the cause")], ids=["cleanly", "with an error"])
def test_a_call_that_ends_during_a_write_keeps_its_status(answers, status):
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        assert runner.run(endings_of_calls(answers, status)) == {status}
