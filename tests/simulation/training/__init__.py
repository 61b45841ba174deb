"""Whole trainers and servers in simulated time. All of Averager's code runs, except for gRPC and the model.

process     an event loop and threads that follow the simulated clock
rpc         gRPC's channels and servers, on simulated connections
replica     a hash chain in place of the weights, and an optimizer around the real `Stepper`
patches     where those take the place of the real things
programs    what people run: a training script, an evaluator and a server
invariants  what must hold after every event, and after healing
world       all of these, with faults to inject
stories     the stories that seeds tell
"""
