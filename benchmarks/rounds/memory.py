"""Peak memory as the kernel records it, so that no short spike slips between two samples."""

from pathlib import Path

import psutil


class PeakMemory:
    """How far this process and its children rise above what they hold now."""

    def __init__(self) -> None:
        this = psutil.Process()
        self._pids = [process.pid for process in [this, *this.children(recursive=True)]]
        for pid in self._pids:
            reset_peak(pid)
        self._start_bytes = sum(map(peak_bytes, self._pids))

    def extra_bytes(self) -> int:
        return sum(map(peak_bytes, self._pids)) - self._start_bytes


def peak_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
