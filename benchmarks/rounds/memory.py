"""Peak memory as the kernel records it, so that no short spike slips between two samples."""

from pathlib import Path

import psutil


class PeakMemory:
    """How far this process and its children rise above what they hold now."""

    def __init__(self) -> None:
        this = psutil.Process()
        self._pids = [process.pid for process in [this, *this.children(recursive=True)]]
        for pid in self._pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the high-water mark.
        self._start_bytes = self._high_water_bytes()

    def extra_bytes(self) -> int:
        return self._high_water_bytes() - self._start_bytes

    def _high_water_bytes(self) -> int:
        lines = (line for pid in self._pids for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))
