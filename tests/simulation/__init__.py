"""A deterministic simulator for the real `Node`: one seed decides the swarm, every delay and every fault.

    clock, network    time, machines and connections
    peer, exchange    what `averager.peer` and `averager.exchange` do for a node, without asyncio or tensors
    trainer           what the client does
    guarantees        what must hold after every event
    world             all of these, with faults to inject and a transcript
    chaos             the stories that seeds tell

`python -m tests.simulation --help` says how to run many seeds, or to replay one.
"""
