"""Runs atheris on each decoder in turn, for a bounded time. An input that fails is saved under build/fuzz."""

import argparse
import io
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, suppress
from pathlib import Path

import atheris

with redirect_stderr(io.StringIO()), atheris.instrument_imports(include=["averager", "averager_client"]):
    from averager.errors import AveragerError
    from tests.fuzz.targets import EXAMPLES

TARGETS = {target.__name__: target for target in EXAMPLES}
FINDINGS = Path("build/fuzz")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="for each decoder")
    parser.add_argument("--only", choices=TARGETS)
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.corpus:
        _fuzz(options.only, options.corpus, options.seconds)
    FINDINGS.mkdir(parents=True, exist_ok=True)
    sys.exit(sum(_run_apart(name, options.seconds) for name in ([options.only] if options.only else TARGETS)))


def _run_apart(name, seconds):
    """libFuzzer ends its process. Returns whether it found anything."""
    with tempfile.TemporaryDirectory() as corpus:
        for number, example in enumerate(EXAMPLES[TARGETS[name]]):
            Path(corpus, str(number)).write_bytes(example)
        command = [sys.executable, "-m", "tests.fuzz", "--only", name, "--seconds", str(seconds), "--corpus", corpus]
        run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    print(f"{name}:", *run.stdout.splitlines()[-40 if run.returncode else -1 :], sep="\n  ", flush=True)
    return run.returncode != 0


def _fuzz(name, corpus, seconds):
    def try_one(data):
        with suppress(AveragerError):
            TARGETS[name](data)

    bounds = [f"-max_total_time={seconds}", "-timeout=5", f"-artifact_prefix={FINDINGS}/{name}-"]
    atheris.Setup([sys.argv[0], corpus, *bounds], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
