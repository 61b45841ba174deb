"""The gRPC service that other peers call."""

from collections.abc import Container, Iterable

import grpc

from averager.exchange.reducer import AttemptOver
from averager.peer.driver import Driver
from averager.peer.rounds import Rounds
from averager.peer.transfer import StateTransfer
from averager.security.directives import DirectiveFiles
from averager.security.gate import Caller
from averager.security.revocations import RevocationFiles
from averager.transport.pipes import drain, fill
from averager.transport.streams import Stream, StreamClosed
from averager.wire import pb
from averager.wire.checks import check_state_request
from averager.wire.greetings import bare_greeting, version_mismatch


class PeerService:
    def __init__(
        self,
        driver: Driver,
        rounds: Rounds,
        transfer: StateTransfer,
        files: RevocationFiles | None,
        directive_files: DirectiveFiles | None,
    ) -> None:
        self._driver, self._rounds, self._transfer = driver, rounds, transfer
        self._files, self._directive_files = files, directive_files

    async def Greet(self, stream: Stream, caller: Caller) -> None:
        greeting, answer = await stream.expect(pb.Greeting), bare_greeting()
        if caller.revocation:
            answer.revocations.append(caller.revocation)
            return await stream.send(answer)
        if version_mismatch(greeting):
            greeting = pb.Greeting()  # it is still answered, so that it can name both sides' versions
        if greeting.HasField("peer"):
            caller.require_to_be(greeting.peer.id)
        whole_answer = None  # it stays so if the node fails
        with self._driver.input(batched=True) as node:
            whole_answer = node.on_greeting(greeting)
        if whole_answer is None:
            raise StreamClosed(grpc.StatusCode.UNAVAILABLE, "this peer is shutting down")
        if not greeting.HasField("peer"):  # it may be `averager revoke` or `averager run`
            whole_answer.unsaved_reason = self._save(greeting.revocations) or self._save_directives(greeting.directives)
        return await stream.send(whole_answer)

    async def Follow(self, stream: Stream, caller: Caller) -> None:
        first = await stream.expect(pb.Notice)
        caller.require_to_be(first.hello.carrier or first.hello.peer.id)
        await self._driver.serve_follower(stream, first)

    async def Reduce(self, stream: Stream, caller: Caller) -> None:
        header = (await stream.expect(pb.Upload)).header
        caller.require_to_be(header.sender)
        try:
            await self._rounds.serve_lane(stream, header)
        except AttemptOver:
            raise StreamClosed(grpc.StatusCode.ABORTED, "this attempt is over") from None

    async def Take(self, stream: Stream, caller: Caller) -> None:
        check_state_request(request := await stream.expect(pb.StateRequest))
        await drain(self._transfer.take(request), stream)

    async def Give(self, stream: Stream, caller: Caller) -> None:
        if pipe := self._transfer.claim((await stream.expect(pb.StateChunk)).ticket):
            self._driver.tasks.spawn(fill(pipe, stream))
            await pipe.until_closed()

    async def GetStatus(self, stream: Stream, caller: Caller) -> None:
        request = await stream.expect(pb.StatusRequest)
        await stream.send(await self._driver.status(forwarded=request.forwarded))

    def _save(self, revocations: Iterable[pb.Revocation]) -> str:
        """Returns why the first one that fails could not be saved. One that has failed before is tried again."""
        known = self._driver.node.revocations.by_name  # only these are genuine
        for revocation in revocations:
            if self._files and revocation.name in known and (reason := self._files.save(known[revocation.name])):
                return reason
        return ""

    def _save_directives(self, directives: Container[pb.SignedDirective]) -> str:
        """Likewise."""
        for signed in self._driver.node.directives.signed():
            if self._directive_files and signed in directives and (reason := self._directive_files.save(signed)):
                return reason
        return ""
