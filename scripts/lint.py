"""The checks behind scripts/lint, which installs their tools."""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "test"
COMPILED = {".c", ".cpp"}
FORMATTED = COMPILED | {".h", ".cu", ".cuh", ".metal", ".mm"}
# A release's programs may never be edited, whatever a later linter thinks of them.
FROZEN = re.compile(r"tests/compatibility/[0-9.]+/")

HEADER_ONLY_CORE = r"core/(fail|half|integers|minifloats|weight_formats)\.h"
KERNEL_API = r"treadle/(?!model\.h|request\.h|tokenizer\.h).*"
SEAM = rf"{KERNEL_API}|core/.*|backends/[^/]*"
# The first entry whose path matches a file says which of the project's headers it may include.
# A header in the file's own folder, or below it, is always allowed.
LAYERS = [
    ("include/", r"treadle/.*"),
    ("src/core/", KERNEL_API),
    ("src/backends/", SEAM),
    ("src/runtime/devices.cpp", rf"{SEAM}|backends/.*"),
    ("src/runtime/cuda_kernel.cpp", rf"{SEAM}|backends/cuda/.*"),
    ("src/runtime/", SEAM),
    ("src/ops/", rf"{SEAM}|runtime/.*"),
    ("src/selftest/", rf"{KERNEL_API}|{HEADER_ONLY_CORE}"),
    ("src/c_api/", rf"treadle/.*|{HEADER_ONLY_CORE}|c_api/[^/]*"),
    ("src/text/", rf"treadle/.*|{HEADER_ONLY_CORE}"),
    ("src/engine/", rf"treadle/.*|{HEADER_ONLY_CORE}|core/embedded_file\.h|text/.*|engine/.*"),
    ("src/server/", rf"treadle/.*|{HEADER_ONLY_CORE}|core/embedded_file\.h|text/.*"),
    ("cli/", rf"treadle/.*|{HEADER_ONLY_CORE}|selftest/selftest\.h|server/server\.h"),
    ("python/", rf"treadle/.*|{HEADER_ONLY_CORE}"),
    ("examples/", r"treadle/.*"),
]


@dataclass(frozen=True)
class Settings:
    files: list[Path]  # Relative to ROOT.
    cache: Path
    jobs: int

    def having(self, suffixes: set[str]) -> list[Path]:
        return [file for file in self.files if file.suffix in suffixes]


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def check_format(settings: Settings) -> bool:
    files = settings.having(FORMATTED)
    return not files or succeeds("clang-format-19", "--dry-run", "--Werror", *files)


def is_allowed(file: Path, header: str) -> bool:
    own_folder = file.parent
    if file.parts[:2] == ("src", "backends"):
        # A back end may use all of itself, and the seam none of them.
        own_folder = Path(*file.parts[:3])
    places = [file.parent, Path("src"), Path("include"), Path()]
    paths = [Path(os.path.normpath(place / header)) for place in places]
    found = next((path for path in paths if (ROOT / path).is_file()), None)
    if found is None or found.is_relative_to(own_folder):
        return True
    if file.parts[0] == "cli" and found.parts[0] == "cli":
        return True
    name = re.sub(r"^(src|include)/", "", found.as_posix())
    allowed = next((rule for path, rule in LAYERS if file.as_posix().startswith(path)), ".*")
    return re.fullmatch(allowed, name) is not None


def check_includes(settings: Settings) -> bool:
    clean = True
    for file in settings.having(FORMATTED):
        text = (ROOT / file).read_text(encoding="utf-8")
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
            if not is_allowed(file, header):
                print(f"{file}: must not include {header}: see LAYERS in scripts/lint.py")
                clean = False
    return clean


def check_ruff(settings: Settings) -> bool:
    files = settings.having({".py", ".pyi"})
    commands = [["check"], ["format", "--check"]] if files else []
    results = [succeeds(sys.executable, "-m", "ruff", *words, "-q", *files) for words in commands]
    return all(results)


def check_mypy(settings: Settings) -> bool:
    """Checks all the source that pyproject.toml lists, if any Python outside tests/ was named."""
    if all(file.parts[0] == "tests" for file in settings.having({".py", ".pyi"})):
        return True
    return succeeds(sys.executable, "-m", "mypy", "--cache-dir", settings.cache / "mypy")


@functools.cache
def compile_flags() -> dict[Path, list[str]]:
    flags = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text(encoding="utf-8")):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"]).resolve()] = words[1 : words.index("-o")]
    return flags


def flags_for(file: Path) -> list[str]:
    """A file that this build leaves out takes the flags of its nearest neighbour."""
    known = compile_flags()
    alike = sorted(other for other in known if other.suffix == file.suffix)
    nearest = max(alike, key=lambda other: len(os.path.commonpath([ROOT / file, other])))
    return [*known[nearest], "-Wno-unknown-warning-option", "-Wno-ignored-optimization-argument"]


@functools.cache
def digest_of(path: str) -> str:
    return hashlib.sha256((ROOT / path).read_bytes()).hexdigest()


@functools.cache
def tidy_version() -> str:
    return output_of("clang-tidy-22", "--version").partition("Host CPU")[0]


def tidy_key(file: Path, flags: Sequence[str]) -> str:
    """A hash of all that decides clang-tidy's verdict, apart from where the checkout is.

    It takes every file that the preprocessor reads as it is, since comments and macros matter.
    """
    rule = output_of("clang-22", *flags, "-w", "-M", file)
    sources = shlex.split(rule.replace("\\\n", " "))[1:]
    configs = [str(folder / ".clang-tidy") for folder in file.parents]
    sources += [config for config in configs if (ROOT / config).is_file()]
    parts = [tidy_version(), *flags, *(f"{source} {digest_of(source)}" for source in sources)]
    return hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


class Preambles:
    """The headers that most files include, parsed once for each set of flags and kept in `folder`.

    They are half of clang-tidy's time. A missing include that they hide fails the tests' build.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._made: dict[tuple[str, ...], Path] = {}

    def flags_for(self, file: Path, flags: Sequence[str]) -> list[str]:
        if file.suffix != ".cpp":
            return []
        uses_gtest = re.search(r"\bTEST(_[FP])?\(", (ROOT / file).read_text(encoding="utf-8"))
        header = "tests/precompiled.h" if uses_gtest else "cmake/precompiled.h"
        key = (*(flag for flag in flags if not flag.startswith("-I")), "-xc++-header", header)
        with self._lock:
            if key not in self._made:
                self._made[key] = self._folder / f"{len(self._made)}.pch"
                output_of("clang-22", "-fpch-instantiate-templates", *key, "-o", self._made[key])
            return ["-include-pch", str(self._made[key])]


def tidy_one(file: Path, cache: Path, preambles: Preambles) -> bool:
    flags = flags_for(file)
    try:
        verdict = cache / tidy_key(file, flags)
    except subprocess.CalledProcessError as error:
        print(f"{file}: does not preprocess\n{error.stderr}", flush=True)
        return False
    if verdict.exists():
        return True
    flags += preambles.flags_for(file, flags)
    command = ["clang-tidy-22", "--quiet", str(ROOT / file), "--", *flags]
    result = subprocess.run(command, cwd=ROOT, check=False, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    verdict.touch()
    return True


def check_tidy(settings: Settings) -> bool:
    cache = settings.cache / "clang-tidy"
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(settings.jobs) as pool:
        tidy = functools.partial(tidy_one, cache=cache, preambles=Preambles(Path(folder)))
        verdicts = list(pool.map(tidy, settings.having(COMPILED)))
    return all(verdicts)


CHECKS: dict[str, Callable[[Settings], bool]] = {
    "format": check_format,
    "includes": check_includes,
    "ruff": check_ruff,
    "mypy": check_mypy,
    "tidy": check_tidy,
}


def project_files() -> list[Path]:
    listing = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return [Path(name) for name in listing.split("\0") if (ROOT / name).is_file()]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/lint")
    parser.add_argument("files", nargs="*", type=Path, help="by default, the whole project")
    parser.add_argument("--only", action="append", choices=CHECKS, help="run just this check")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1)
    parser.add_argument("--cache", type=Path, required=True, help="where verdicts are kept")
    arguments = parser.parse_args()
    for file in arguments.files:
        if not file.is_file() or not file.resolve().is_relative_to(ROOT):
            parser.error(f"{file} is not a file of this project")
    files = [file.resolve().relative_to(ROOT) for file in arguments.files] or project_files()
    files = [file for file in files if not FROZEN.match(file.as_posix())]
    settings = Settings(files, arguments.cache, arguments.jobs)

    failed = False
    for name in arguments.only or CHECKS:
        passed = CHECKS[name](settings)
        print(f"lint: {name} {'passed' if passed else 'FAILED'}", flush=True)
        failed = failed or not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
