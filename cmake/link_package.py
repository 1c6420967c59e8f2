"""Installs the Python package as links into the checkout and a build folder, for ./dev."""

import shutil
import sys
import sysconfig
from pathlib import Path

import tomllib


def main(build: Path) -> None:
    root = Path(__file__).resolve().parent.parent
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    site = Path(sysconfig.get_path("platlib"))
    package, metadata = site / "pumice", site / "pumice-0.dist-info"
    for folder in (package, metadata):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    for source in [*(root / "python/pumice").iterdir(), *build.glob("python/*.so"), build / "bin"]:
        (package / source.name).symlink_to(source)

    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: pumice\nVersion: {project['version']}\n"
    )
    groups = {"console_scripts": project["scripts"], **project.get("entry-points", {})}
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
