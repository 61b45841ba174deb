import subprocess

import pytest

from benchmarks import releases
from tests.releases.processes import raises_in_worker


def test_each_side_imports_its_own_code(old, new):
    old.worker.call(releases.require_imported_from, old.code.installed)
    with raises_in_worker("ReleaseError"):
        new.worker.call(releases.require_imported_from, old.code.installed)
    assert new.worker.call(releases.package_folders) == releases.package_folders()


def test_a_history_without_the_release_says_how_to_fetch_it(monkeypatch, tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    monkeypatch.setattr(releases, "ROOT", tmp_path)
    with pytest.raises(releases.ReleaseError, match="git fetch --unshallow"):
        releases.install("first-release", tmp_path / "installed")
