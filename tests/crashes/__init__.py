"""A failure is injected into each kind of task. It must fail its attempt or its peer, with the cause."""
