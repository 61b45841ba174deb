"""Runs many seeds over all cores, or replays one."""

import argparse
import gc
import multiprocessing
import sys
import traceback

from tests.simulation.seeds import failure_of, prepare

_MOST_FAILURES = 20
_WORLDS = "nodes", "training"  # of even and odd seeds


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", choices=_WORLDS, help="skip the seeds of the other kind of world")
    parser.add_argument("--jobs", type=int, help="processes; one for each core by default")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one seed's transcript")
    parser.add_argument("--messages", action="store_true", help="with --replay: every control message too")
    options = parser.parse_args()
    if options.replay is not None:
        return replay(options.replay, options.messages)
    seeds = range(options.first, options.first + options.seeds)
    if options.only:
        seeds = seeds[(seeds.start + _WORLDS.index(options.only)) % 2 :: 2]
    return sweep(seeds, options.jobs)


def replay(seed, traces_messages):
    world, play = prepare(seed, traces_messages=traces_messages)
    try:
        play(world, seed)
    except Exception:
        print(world.transcript, traceback.format_exc(), sep="\n")
        return 1
    print(world.transcript)
    return 0


def sweep(seeds, jobs):
    done = failures = 0
    with multiprocessing.Pool(jobs, _collect_rarely) as pool:
        for done, failure in enumerate(pool.imap(failure_of, seeds, chunksize=20), start=1):
            if failure:
                failures += 1
                print(failure, flush=True)
            if failures == _MOST_FAILURES:
                break
            if done % 5000 == 0:
                print(f"{done:,} of {len(seeds):,} seeds", flush=True)
    print(f"{done:,} seeds from {seeds.start:,} on: {failures} failed")
    return int(failures > 0)


def _collect_rarely():
    """A world is garbage all at once, at its end. Looking for some before then only costs time."""
    gc.freeze()
    gc.set_threshold(100_000)


if __name__ == "__main__":
    sys.exit(main())
