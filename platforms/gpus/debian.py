"""Debian's packages, unpacked under .dev/ and never installed, so that they need no root."""

import fcntl
import getpass
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".dev" / "debian"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# Automake's status for a test that could not be run. Pumice's own are 0 to 3.
UNAVAILABLE = 77
# The loader of each architecture, in the folder of its libraries.
LOADERS = {
    "amd64": "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2",
    "arm64": "usr/lib/aarch64-linux-gnu/ld-linux-aarch64.so.1",
}


class UnavailableError(Exception):
    """The packages cannot be had."""


@dataclass(frozen=True)
class Tree:
    """The files of some packages."""

    path: Path
    architecture: str

    @property
    def libraries(self) -> Path:
        return (self.path / LOADERS[self.architecture]).parent

    def loader(self, preloaded: Sequence[Path] = (), searched: Sequence[Path] = ()) -> list[str]:
        """Words that start a program with this tree's C library, which is newer than the host's."""
        return [
            str(self.path / LOADERS[self.architecture]),
            *("--library-path", ":".join(map(str, [self.libraries, *searched]))),
            *("--preload", ":".join(map(str, preloaded))),
        ]


def _output(*words: str | Path, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise UnavailableError(f"this machine has no {words[0]}") from error
    if done.returncode != 0:
        raise UnavailableError(f"{words[0]} said:\n{done.stdout}{done.stderr}".rstrip())
    return done.stdout


def _archive() -> str:
    if named := os.environ.get("DEBIAN_MIRROR"):
        return named
    system = platform.freedesktop_os_release()
    own = {system.get("VERSION_CODENAME"), "stable", "testing", "unstable", "sid"}
    query = "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"
    for release, address in map(str.split, _output("apt-get", *query).splitlines()):
        if system["ID"] == "debian" and release in own:
            return address
    raise UnavailableError(
        "apt's configuration names no Debian archive. "
        "Install debian-archive-keyring, and set DEBIAN_MIRROR to the address of one"
    )


def _fetch(suite: str, packages: Sequence[str], alone: bool, tree: Tree) -> None:
    # An apt that believes nothing is installed fetches every dependency.
    state = FOLDER / f"apt-{suite}-{tree.architecture}"
    archives = state / "cache/archives"
    shutil.rmtree(archives, ignore_errors=True)
    for folder in (state / "empty", state / "lists/partial", archives / "partial"):
        folder.mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_archive()} {suite} main\n")
    settings = {
        "APT::Architecture": tree.architecture,
        "APT::Architectures": tree.architecture,
        "APT::Sandbox::User": getpass.getuser(),
        "Acquire::Languages": "none",
        "Dir::Cache": state / "cache",
        "Dir::Etc::Preferences": state / "empty/preferences",
        "Dir::Etc::PreferencesParts": state / "empty",
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "empty",
        "Dir::State": state,
        "Dir::State::Status": state / "status",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _output(*apt, "--error-on=any", "update")
    how = ["download"] if alone else ["install", "--download-only", "--no-install-recommends"]
    _output(*apt, *how, *packages, cwd=archives)
    for package in archives.glob("*.deb"):
        _output("dpkg-deb", "--extract", package, tree.path)
    shutil.rmtree(archives)


def unpack(
    name: str,
    suite: str,
    packages: Sequence[str],
    *,
    alone: bool = False,
    architecture: str = "amd64",
) -> Tree:
    """The packages, with their dependencies unless `alone`. Exits if they cannot be had."""
    tree = Tree(FOLDER / name, architecture)
    wanted = f"{', '.join(packages)} from Debian {suite}"
    stamp = tree.path / "unpacked"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return tree
        print(f"Fetching {wanted} into {tree.path}", file=sys.stderr)
        shutil.rmtree(tree.path, ignore_errors=True)
        try:
            if platform.machine() != "x86_64":
                raise UnavailableError(f"they are for x86_64, and this is {platform.machine()}")
            _fetch(suite, packages, alone, tree)
        except UnavailableError as error:
            print(f"NOT CHECKED: cannot get {wanted}: {error}", file=sys.stderr)
            sys.exit(UNAVAILABLE)
        stamp.write_text(wanted)
    return tree
