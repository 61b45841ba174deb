"""Earlier releases, installed from this repository's history, for tests and benchmarks to run beside today's code."""

import compileall
import importlib.util
import io
import subprocess
import tomllib
import zipfile
from pathlib import Path, PurePosixPath

RELEASES = {
    "first-release": "c741e9cb95889e1fca01b9ad6e1b603d0f12c1c5",
}
PACKAGES = ("averager", "averager_client")
ROOT = Path(__file__).resolve().parents[1]


class ReleaseError(RuntimeError):
    """A release cannot be installed, or is not the code that a process imports."""


def install(release: str, folder: Path) -> Path:
    """Puts the packages of the release's wheel into `folder`. First on a process's path, it hides today's code."""
    wheel = tomllib.loads(read(release, "pyproject.toml"))["tool"]["hatch"]["build"]["targets"]["wheel"]
    for package in wheel["packages"]:
        archive = _git("archive", "--format=zip", f"{_commit_of(release)}:{package}")
        with zipfile.ZipFile(io.BytesIO(archive)) as files:
            files.extractall(folder / PurePosixPath(package).name)
    compileall.compile_dir(folder, quiet=1)
    return folder


def read(release: str, path: str) -> str:
    """A file of the repository, as it was in the release."""
    return _git("cat-file", "blob", f"{_commit_of(release)}:{path}").decode()


def package_folders() -> list[Path]:
    """Where this process imports the packages from."""
    return [Path(importlib.util.find_spec(package).origin).resolve().parent for package in PACKAGES]


def require_imported_from(folder: Path) -> None:
    """Today's code is on the path too, and a comparison of it with itself would always look well."""
    if any(found.parent != folder.resolve() for found in package_folders()):
        raise ReleaseError(f"expected the release in {folder}, and this process imports {package_folders()}")


def _commit_of(release: str) -> str:
    commit = RELEASES[release]
    try:
        _git("cat-file", "-e", f"{commit}^{{commit}}")
    except ReleaseError as error:
        raise ReleaseError(
            f"{release} is commit {commit}, which the history in {ROOT} lacks. "
            f"Fetch it with `git fetch --unshallow` or `git fetch origin {commit}`. ({error})"
        ) from None
    return commit


def _git(*arguments: str) -> bytes:
    try:
        result = subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)
    except FileNotFoundError:
        raise ReleaseError("git is not installed") from None
    if result.returncode:
        raise ReleaseError(f"`git {' '.join(arguments)}` failed: {result.stderr.decode().strip()}")
    return result.stdout
