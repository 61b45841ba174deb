"""A deterministic simulator: one seed decides the swarm, every delay and every fault.

It has two kinds of world. Both stand on

    clock, network    time, machines and connections
    environment       those, with the faults that can befall them, and a transcript

Even seeds run the real `Node` alone, which is cheap enough for larger swarms and needs no torch:

    peer, exchange    what `averager.peer` and `averager.exchange` do for a node, without asyncio or tensors
    trainer           what the client does
    guarantees        what must hold after every event
    world             all of these, with faults to inject
    chaos             the stories that seeds tell

Odd seeds run whole trainers and servers, with their optimizers and catching up: see `training`.

`python -m tests.simulation --help` says how to run many seeds, or to replay one.
"""
