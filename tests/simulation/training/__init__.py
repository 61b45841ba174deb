"""Whole trainers and servers in simulated time. All of Averager's code runs, except for gRPC, disks and the model.

process                         an event loop and threads that follow the simulated clock
rpc                             gRPC's channels and servers, on simulated connections
disk                            a server's files, which outlast a crash
replica                         a hash chain in place of the weights, and an optimizer around the real `Stepper`
patches                         where those take the place of the real things
programs                        what people run: a training script, an evaluator and a server, which may be a keeper
invariants, keeping_invariants  what must hold after every event, and after healing
world                           all of these, with faults to inject
staging, storm                  the parts that stories share
stories, kept_stories           the stories that seeds tell
"""
