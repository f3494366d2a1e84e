"""The process in which all contenders run. It tells its supervisor each step before taking it."""

import contextlib
import importlib
import os
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
import torch
import treadle

from bench.case import FLOOR, PEER_LENIENCY, Call, Case, EngineCase, Run, leniency
from bench.results import TREADLE, RowResult
from bench.suites import Row, Suite
from bench.timing import (
    BrokenDevice,
    Burst,
    GraphBurst,
    HostBurst,
    take_turns,
    time_runs,
    workers_apart,
)

#: Seconds after which a step counts as hung. A compiled kernel's first burst takes milliseconds.
STEP_LIMIT = 120.0
KERNEL_LIMIT = 15.0
CPU_LIMIT_FACTOR = 5

GPU_ROWS_AT_ONCE = 50

#: Whole models run for seconds at a time, and need fewer rounds.
MAX_ENGINE_ROUNDS = 3

#: A contender that has ended this many workers in a suite sits out the rest of it.
MAX_CRASHES = 2


@dataclass
class Job:
    rows: list[tuple[Suite, Row]]
    forced: list[str]
    #: Patterns for the names of the peers to run.
    peers: list[str]
    rounds: int
    #: Overrides each suite's own device.
    device: str | None = None
    #: Why a worker ended, by suite, row and contender. No contender means the row as a whole.
    crashes: dict[tuple[str, str, str], str] = field(default_factory=dict)


def _describe(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {' '.join(lines[:3])}"[:400]


def _machine(device: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"treadle": treadle.__version__, "torch": str(torch.__version__)}
    if device == "cuda":
        cudnn: Any = torch.backends.cudnn
        return {**facts, "device": torch.cuda.get_device_name(), "cudnn": cudnn.version()}
    name = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).split(": ")[1]
    return {**facts, "cpu": name, "threads": torch.get_num_threads(), "numpy": numpy.__version__}


class SuiteRun:
    def __init__(self, job: Job, suite: Suite, supervisor: Connection) -> None:
        self.job, self.suite, self.supervisor = job, suite, supervisor
        self.device = job.device or suite.device
        self.configs = {TREADLE: suite.force}
        for text in job.forced:
            self.configs[f"{TREADLE}[{text}]"] = ",".join(filter(None, (suite.force, text)))

    def announce(self, row: str, contender: str, limit: float) -> None:
        factor = CPU_LIMIT_FACTOR if self.device == "cpu" else 1
        self.supervisor.send(("step", (self.suite.name, row, contender), limit * factor))

    @contextlib.contextmanager
    def step(self, row: str, contender: str, result: RowResult, limit: float) -> Iterator[None]:
        """Notes a failure in `result` and carries on, unless it has left the device unusable."""
        self.announce(row, contender, limit)
        try:
            yield
        except BrokenDevice:
            raise
        except ImportError as error:
            result["failures"][contender] = f"not installed: {error.name or error}"
        except Exception as error:
            if self.device == "cuda":
                try:
                    torch.cuda.synchronize()
                except Exception:
                    raise BrokenDevice(_describe(error)) from error
            refused = self.configs.get(contender) and isinstance(
                error, ValueError | treadle.UnsupportedError
            )
            result["failures"][contender] = f"refused: {error}" if refused else _describe(error)

    def earlier_crash(self, row: str, contender: str) -> str | None:
        crashes = self.job.crashes
        if reason := crashes.get((self.suite.name, row, contender)):
            return reason
        count = sum((suite, name) == (self.suite.name, contender) for suite, _, name in crashes)
        return "skipped: it crashed in other rows" if contender and count >= MAX_CRASHES else None

    def compile_all(self, cases: list[Case]) -> None:
        def compile_one(case: Case, config: str) -> None:
            # A failure comes again when the row runs, and is reported then.
            with (
                contextlib.suppress(Exception),
                treadle.experimental.force_config(config),
                treadle.experimental.compile_only(),
            ):
                case.treadle(0)

        if self.device == "cuda" and not self.earlier_crash("", ""):
            self.announce("", "", STEP_LIMIT)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                for config in self.configs.values():
                    for case in cases:
                        pool.submit(compile_one, case, config)

    def forced_call(self, name: str, case: Case, result: RowResult) -> Call:
        config = self.configs[name]

        def call(index: int) -> torch.Tensor:
            with treadle.experimental.force_config(config):
                return case.treadle(index)

        chosen = call if config else case.treadle
        with treadle.trace() as launches:
            chosen(0)
        result["launches"][name] = [str(launch) for launch in launches]
        return chosen

    def wants(self, peer: str) -> bool:
        return any(fnmatch(peer, name) for name in self.job.peers) and self.suite.runs(peer)

    def measure_engine(self, row: str, case: EngineCase, result: RowResult) -> None:
        peers = {name: peer for name, peer in case.peers.items() if self.wants(name)}
        runs: dict[str, Run] = {}
        for name, prepare in {TREADLE: case.treadle, **peers}.items():
            if reason := self.earlier_crash(row, name):
                result["failures"][name] = reason
                continue
            with self.step(row, name, result, STEP_LIMIT):
                runs[name] = prepare()
        with self.step(row, "", result, STEP_LIMIT * len(runs) + STEP_LIMIT):
            result["us"] = time_runs(runs, min(self.job.rounds, MAX_ENGINE_ROUNDS))

    def measure(self, row: str, case: Case, result: RowResult) -> None:
        contenders: dict[str, Callable[[], Call]] = {
            name: partial(self.forced_call, name, case, result) for name in self.configs
        }
        contenders |= {name: peer for name, peer in case.peers.items() if self.wants(name)}

        on_gpu = self.device == "cuda"
        bursts: dict[str, Burst] = {}
        for name, prepare in contenders.items():
            if reason := self.earlier_crash(row, name):
                result["failures"][name] = reason
                continue
            limit = KERNEL_LIMIT if on_gpu and name in self.configs else STEP_LIMIT
            with self.step(row, name, result, limit):
                burst: Burst
                if on_gpu:
                    burst = GraphBurst(prepare(), case.sets)
                else:
                    burst = HostBurst(prepare(), case.sets, case.sets if name == FLOOR else 1)
                output = burst.output()
                if name != FLOOR:
                    # The reference may first have to load a large library.
                    self.announce(row, name, STEP_LIMIT)
                    leniency.set(1.0 if name in self.configs else PEER_LENIENCY)
                    case.check(output)
                bursts[name] = burst
        limit = KERNEL_LIMIT * len(contenders) if on_gpu else STEP_LIMIT
        placement = contextlib.nullcontext() if on_gpu else workers_apart()
        with self.step(row, "", result, limit), placement:
            result["us"] = take_turns(bursts, self.job.rounds)

    def build(self, row: Row) -> tuple[Case | EngineCase | None, RowResult]:
        result: RowResult = {"us": {}, "failures": {}, "launches": {}}
        if "relative_to" in row:
            result["relative_to"] = row["relative_to"]
        if reason := self.earlier_crash(row["name"], ""):
            result["failures"][""] = reason
            return None, result
        with self.step(row["name"], "", result, STEP_LIMIT):
            torch.manual_seed(0)
            case = importlib.import_module(f"bench.{self.suite.builder}").make_case(
                row, self.device
            )
            if isinstance(case, EngineCase):
                result["tokens"] = case.tokens
            else:
                result["flop"], result["bytes"] = case.flop, case.bytes
            return case, result
        return None, result

    def run(self, rows: list[Row]) -> None:
        if self.device == "cuda":
            # The default stream cannot be captured, and libraries keep state for each stream.
            stream: Any = torch.cuda.Stream
            torch.cuda.set_stream(stream())
        self.supervisor.send(("machine", _machine(self.device)))
        # On a GPU many rows' inputs are made first, so that their kernels compile side by side.
        size = GPU_ROWS_AT_ONCE if self.device == "cuda" else 1
        for group in (rows[first : first + size] for first in range(0, len(rows), size)):
            built = [self.build(row) for row in group]
            self.compile_all([case for case, _ in built if isinstance(case, Case)])
            for row in group:
                case, result = built.pop(0)
                if isinstance(case, EngineCase):
                    self.measure_engine(row["name"], case, result)
                elif case:
                    self.measure(row["name"], case, result)
                self.supervisor.send(("row", result))
        if self.device == "cuda":
            torch.cuda.empty_cache()


def work(job: Job, supervisor: Connection) -> None:
    try:
        for suite in dict.fromkeys(suite for suite, _ in job.rows):
            rows = [row for owner, row in job.rows if owner == suite]
            if (job.device or suite.device) == "cuda" and not torch.cuda.is_available():
                for _ in rows:
                    supervisor.send(("row", {"us": {}, "failures": {"": "no CUDA device"}}))
            else:
                SuiteRun(job, suite, supervisor).run(rows)
    except Exception as error:
        supervisor.send(("crash", _describe(error)))
        # Destructors would only raise again on a broken context.
        os._exit(1)
