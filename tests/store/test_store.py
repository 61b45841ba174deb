"""Whatever happens to its files, a store opens to a whole step that really happened, or refuses with the cause."""

import errno
import os
import shutil
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from averager import files
from averager.errors import ConfigError
from averager.keeper import chores
from averager.replica.steps import CommittedStep
from averager.store import Damaged, Store, records
from averager.store import store as store_module
from averager.wire import pb
from tests.keeper.scenes import RUN, warnings_in
from tests.store.version_1 import LAST_STEP, assert_head_really_happened, copy_to


@pytest.fixture
def root(tmp_path):
    return copy_to(tmp_path / "state")


def opened(root, run=RUN):
    return closing(Store(root, run))


def file_of(root, step, suffix):
    [path] = root.glob(f"*/{step:012d}-*.{suffix}")
    return path


def test_version_1_opens(root):
    with opened(root) as store:
        assert (store.contents.head.step, store.contents.held_steps) == (LAST_STEP, [range(1, LAST_STEP + 1)])
        assert_head_really_happened(store)


@contextmanager
def copying_each_state(folder, copies):
    """After each line that the store runs, as if the process had been killed there."""
    seen, sources = [], {module.__file__ for module in (files, records, store_module)}

    def trace(frame, *_):
        if frame.f_code.co_filename not in sources:
            return None
        if (state := {path: path.stat().st_size for path in folder.rglob("*")}) not in seen:
            seen.append(state)
            shutil.copytree(folder, copies / f"{len(seen):03d}")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def test_a_kill_at_any_point_of_writing_loses_no_step_that_was_saved(root, tmp_path):
    with opened(root) as source:
        first, *_ = source.contents.snapshots
        steps = [
            CommittedStep.from_tree(record.read()[0]["step"]) for record in source.contents.records if record.parent
        ]

    with opened(tmp_path / "new") as store, copying_each_state(tmp_path / "new", tmp_path / "copies"):
        store.add_snapshot(first.read(), first.history, first.lineage, is_foldable=True)
        for step in steps:
            store.add_step(step)
            chores.fold(store, threading.Event())  # which also deletes the oldest snapshot
        store.make_room()

    heads = []
    for copy in sorted((tmp_path / "copies").iterdir()):
        with opened(copy) as store:
            heads.append(store.contents.head.step)
            if heads[-1]:
                assert_head_really_happened(store)
        assert not list(copy.glob("*/*.d*"))  # no draft is left, and nothing counts as damaged
    assert heads == sorted(heads)
    assert (set(heads), len(heads) > 30) == (set(range(LAST_STEP + 1)), True)


def test_a_rollback_that_is_killed_at_any_point_is_completed_at_the_next_start(root, tmp_path):
    with opened(root) as store, copying_each_state(root, tmp_path / "copies"):
        directive = pb.Directive(run=RUN, era=store.contents.head.era + 1, rollback_step=2)
        directive.rollback_id = store.contents.held_at(2).history.id
        chores.obey(store, directive)

    for copy in (copies := sorted((tmp_path / "copies").iterdir())):
        with opened(copy) as store:
            assert_head_really_happened(store)
            chores.obey(store, directive)
            assert (store.contents.head.step, store.contents.head.era) == (2, directive.era)
    assert len(copies) > 5


def truncations(data):
    return [data[:size] for size in (0, 4, 8, 100, len(data) // 2, len(data) - 32, len(data) - 1)] + [data + b"\0"]


def flips(data):
    places = {*range(0, 9), *range(9, len(data), len(data) // 40), len(data) - 1}
    return [data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :] for place in sorted(places)]


@pytest.mark.parametrize("damage", [truncations, flips])
@pytest.mark.parametrize(
    ("step", "suffix", "head"), [(6, "step", 5), (5, "step", 4), (4, "snapshot", 6)], ids=["tail", "middle", "snapshot"]
)
def test_a_damaged_file_is_set_aside_loudly(root, caplog, damage, step, suffix, head):
    file_of(root, 5, "snapshot").unlink()
    path = file_of(root, step, suffix)
    for data in damage(path.read_bytes()):
        path.write_bytes(data)
        caplog.clear()

        with opened(root) as store:
            assert store.contents.head.step == head
            assert_head_really_happened(store)

        [warning] = warnings_in(caplog)
        assert warning.startswith(f"{path} is damaged: ")
        assert warning.endswith(f"the other files reach step {head}.")
        assert path.with_name(f"{path.name}.damaged").read_bytes() == data


def test_without_a_sound_snapshot_it_refuses_and_changes_nothing(root):
    for step in 1, 4, 5:
        file_of(root, step, "snapshot").write_bytes(b"")
    before = set(root.rglob("*.s*"))

    with pytest.raises(ConfigError, match=r"snapshot is damaged: it is cut short, and there is no other snapshot"):
        Store(root, RUN)
    assert set(root.rglob("*.s*")) == before


def test_it_also_refuses_if_its_last_snapshot_was_set_aside_while_it_ran(root):
    with opened(root) as store:
        for snapshot in store.contents.snapshots:
            store.set_aside(Damaged(snapshot, "it has rotted"))

    with pytest.raises(ConfigError, match="there is no other snapshot"):
        Store(root, RUN)


def test_a_passing_error_condemns_no_file(root, monkeypatch):
    def fail(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with monkeypatch.context() as busy:
        busy.setattr(Path, "open", fail)
        with pytest.raises(ConfigError, match="Too many open files"):
            Store(root, RUN)
    assert not list(root.glob("*/*.damaged"))


def test_a_file_of_a_later_version_is_refused_and_not_taken_for_damage(root, monkeypatch):
    with opened(root) as store, monkeypatch.context() as later:
        later.setattr(records, "VERSION", 2)
        store.contents.chain[-1].write([{}])

    with pytest.raises(ConfigError, match="has version 2 of the format, and this release reads 1"):
        Store(root, RUN)


def test_a_full_disk_leaves_no_draft_and_the_head_as_it_was(root, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with opened(root) as store:
        before = set(root.rglob("*"))
        monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(OSError, match="No space"):
            chores.fold(store, threading.Event())
        assert set(root.rglob("*")) == before

        for _ in range(5):
            store.make_room()
        assert (store.contents.records, store.contents.head.step) == (store.contents.chain, LAST_STEP)
        assert_head_really_happened(store)


def test_a_folder_has_one_owner_at_a_time(root):
    with opened(root), pytest.raises(ConfigError, match="Another keeper or trainer of run 'default' uses"):
        Store(root, RUN)
    with opened(root) as store:
        assert store.contents.head.step == LAST_STEP


def test_any_name_gets_a_folder_of_its_own_inside_the_root(tmp_path):
    names = "../x", "/etc", "..", ".", "x", "X", "a/b", "a\\b", "a-b", "CON", "лама", "羊驼", "x" * 128
    for name in names:
        Store(tmp_path / "runs", name).close()

    assert list(tmp_path.iterdir()) == [tmp_path / "runs"]
    assert len({path.name.lower() for path in (tmp_path / "runs").iterdir()}) == len(names)


def test_files_that_others_leave_in_the_folder_are_no_concern(root, caplog):
    [folder] = root.iterdir()
    for name in ".DS_Store", "notes.txt", f"._{file_of(root, 4, 'snapshot').name}":
        (folder / name).write_text("not ours")
    shutil.copy(file_of(root, 5, "step"), folder / f"{file_of(root, 5, 'step').stem} - Copy.step")

    with opened(root) as store:
        assert (store.contents.head.step, warnings_in(caplog)) == (LAST_STEP, [])
