"""How much memory this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# By controller, as /proc/self/cgroup names it: where its groups are mounted, and the file that holds a group's limit.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max"),  # version 2
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def usable_memory_bytes(root: Path = Path("/")) -> float:
    """The machine's memory, or less under the limit of a container or a systemd unit."""
    return min([_physical_bytes(), *_cgroup_limits(root)])


def _physical_bytes() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):  # Windows has no `sysconf`
        return 16e9


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Every ancestor's limit holds too. A container may see its own group at the top, whatever its path says."""
    for controller, group in _own_groups(root):
        if controller in _CGROUPS:
            mount, limit_file = _CGROUPS[controller]
            for ancestor in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such group, or "max"
                    yield int((root / mount / ancestor / limit_file).read_text())


def _own_groups(root: Path) -> Iterator[tuple[str, PurePosixPath]]:
    with suppress(OSError):  # only Linux has the file
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controller, path = line.split(":", 2)
            yield controller, PurePosixPath(path.lstrip("/"))
