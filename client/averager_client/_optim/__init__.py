"""The optimizers.

A `Replica` is one trainer's copy of the run's state, and knows nothing of the network. A `Stepper` takes it through
swarm steps and catches it up, and a `Donor` lets others catch up from it.
"""
