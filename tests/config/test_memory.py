import pytest

from averager.config.memory import usable_memory_bytes
from tests.namespaces import run_isolated

LIMIT = 2**28
NO_LIMIT = 9223372036854771712  # as version 1 writes it


@pytest.fixture
def machine(tmp_path):
    def make(groups, limits):
        files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{path}": text for path, text in limits.items()}
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{text}\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        pytest.param("0::/", {"memory.max": LIMIT}, id="a container"),
        pytest.param("0::/a.slice/b", {"a.slice/memory.max": "max", "a.slice/b/memory.max": LIMIT}, id="a unit"),
        pytest.param("0::/pod/a:b", {"pod/memory.max": LIMIT, "pod/a:b/memory.max": 2 * LIMIT}, id="its parent's"),
        pytest.param("5:cpu:/x\n4:memory:/docker/1f\n0::/", {"memory/memory.limit_in_bytes": LIMIT}, id="version 1"),
    ],
)
def test_a_control_groups_limit_counts(machine, groups, limits):
    assert usable_memory_bytes(machine(groups, limits)) == LIMIT


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/own", {"own/memory.max": "max", "other/memory.max": LIMIT}),
        ("4:memory:/", {"memory/memory.limit_in_bytes": NO_LIMIT}),
    ],
)
def test_without_a_limit_the_machines_memory_counts(machine, tmp_path, groups, limits):
    assert LIMIT < usable_memory_bytes(tmp_path / "not Linux") == usable_memory_bytes(machine(groups, limits))


def test_a_servers_default_budget_is_half_of_its_containers_limit():
    folder = "/sys/fs/cgroup"
    limits = f"mkdir {folder}/memory && echo {LIMIT} | tee {folder}/memory.max > {folder}/memory/memory.limit_in_bytes"
    program = "from averager.config.sources import serve_settings; print(serve_settings(None).memory)"
    assert float(run_isolated("-c", program, setup=f"mount -t tmpfs none {folder} && {limits}")) == LIMIT / 2
