"""Runs the measurements. Each allocator lives in a worker process, and one works at a time."""

import json
import os
import select
import subprocess
import time
from dataclasses import asdict, replace
from typing import Any

from plan import Program, Workload

Figures = dict[str, Any]  # As in harness/job.h, each a list over the rounds; or {"error": text}.

START_LIMIT = 120  # Seconds. Importing a framework from a cold disk is slow.
TRACE_ROUNDS = 3


class Worker:
    def __init__(self, program: Program, device: str) -> None:
        # usmm is timed with its defaults, whatever the shell has set.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("USMM_")}
        self._process = subprocess.Popen(
            [*program.command, device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | dict(program.environment),
            bufsize=0,
        )

    def send(self, job: dict[str, Any]) -> None:
        assert self._process.stdin
        self._process.stdin.write(json.dumps(job).encode() + b"\n")

    def receive(self, limit: float) -> dict[str, Any]:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], limit)[0]:
            return {"error": f"no answer in {limit:g} s"}
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        return {"error": f"the worker ended with status {self._process.wait()}"}

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()


class Workers:
    """`about` describes the allocators that started, and `missing` says why the others did not."""

    def __init__(
        self, names: list[str], programs: dict[str, Program], device: str, limit: float
    ) -> None:
        self._device, self._limit = device, limit
        self._programs = {
            name: programs[name]
            for name in names
            if name in programs and programs[name].needs.exists()
        }
        self.about: dict[str, str] = {}
        self.missing = {name: "not installed" for name in names if name not in self._programs}
        self.seconds = dict.fromkeys(self._programs, 0.0)
        # All start at once, and all are idle before the first is timed.
        self._running = {each: Worker(each, device) for each in set(self._programs.values())}
        greetings = {each: worker.receive(START_LIMIT) for each, worker in self._running.items()}
        for name, program in self._programs.items():
            if "error" in greetings[program]:
                self.missing[name] = greetings[program]["error"]
            else:
                self.about[name] = greetings[program]["about"]

    def close(self) -> None:
        for worker in self._running.values():
            worker.stop()

    def measure(self, workload: Workload, names: list[str]) -> dict[str, Figures]:
        """Churn makes its own rounds. A trace needs a fresh pool for each, so they take turns."""
        results: dict[str, Figures] = {name: {} for name in names}
        spent = dict.fromkeys(names, 0.0)
        timed = workload.trace and workload.passes > 1 and workload.pattern != "settle"
        for turn in range(TRACE_ROUNDS if timed else 1):
            for name, figures in results.items():
                if "error" in figures or spent[name] > self._limit:
                    continue
                start = time.monotonic()
                answer = self._ask(name, replace(workload, passes=2) if turn else workload)
                spent[name] += time.monotonic() - start
                if "error" in answer:
                    results[name] = answer
                    continue
                for key, value in answer.items():
                    if value:
                        figures.setdefault(key, []).extend(
                            value if isinstance(value, list) else [value]
                        )
        for name in names:
            self.seconds[name] += spent[name]
        return results

    def _ask(self, name: str, workload: Workload) -> dict[str, Any]:
        program = self._programs[name]
        worker = self._running.get(program)
        answer: dict[str, Any] = {}
        if worker is None:
            worker = self._running[program] = Worker(program, self._device)
            answer = worker.receive(START_LIMIT)
        if "error" not in answer:
            worker.send(asdict(workload) | {"allocator": name, "device": self._device})
            answer = worker.receive(20 * self._limit)
        # Only a new process gives malloc a fresh heap, and on the CPU one costs little.
        if "error" in answer or self._device == "cpu":
            self._running.pop(program).stop()
        return answer
