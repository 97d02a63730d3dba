"""Creates a virtual environment for each peer on first use. `NAME.txt` lists its packages."""

import os
import subprocess
import sys
from pathlib import Path

USUAL_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "embserve" / "peers"


def prepare(home: Path, peer: str) -> Path:
    """Installs the peer if it is missing or out of date. Returns its environment's Python."""
    folder, wanted = home.resolve() / peer, Path(__file__).with_name(f"{peer}.txt")
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        subprocess.check_call([sys.executable, "-m", "venv", folder])
        subprocess.check_call([python, "-m", "pip", "install", "--quiet", "--requirement", wanted])
        installed.write_text(wanted.read_text())
    return python


def site_packages(python: Path) -> Path:
    (folder,) = python.parents[1].glob("lib/python3*/site-packages")
    return folder


def version(python: Path, package: str) -> str:
    (record,) = site_packages(python).glob(f"{package}-*.dist-info")
    return record.stem.rpartition("-")[2]
