"""The optimizers.

`Work` is what a trainer has done since the last step, beside its `Replica`. A `Stepper` takes the two through the
run's steps and catches them up, and a `DonorService` lets others catch up from them.
"""
