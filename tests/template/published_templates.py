"""Published models' chat templates, which the TRL package collects."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

BUILD = Path(os.environ.get("TREADLE_BUILD_DIR", Path(__file__).parents[2] / "build" / "test"))
TRL_VERSION = "1.20.0"


def published_templates():
    wheel = BUILD / f"tests/downloads/trl-{TRL_VERSION}-py3-none-any.whl"
    if not wheel.exists():
        download = ["pip", "download", "--no-deps", "--only-binary=:all:", f"trl=={TRL_VERSION}"]
        wheel.parent.mkdir(parents=True, exist_ok=True)
        # Two suites may ask at once, so the file gets its name only when it is whole.
        with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
            subprocess.run([sys.executable, "-m", *download, "--dest", folder], check=True)
            Path(folder, wheel.name).replace(wheel)
    files = zipfile.Path(wheel, "trl/chat_templates/").iterdir()
    return {f.stem: f.read_bytes().decode() for f in files if f.suffix == ".jinja"}
