"""One run of trainctl, driven through its command line."""

from __future__ import annotations

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any, Callable

from .programs import call, output_of
from .verdicts import expect, wait_for

JOBS = Path(__file__).resolve().parent / "jobs"
STEPS, SAVE_INTERVAL, HOLD_AT = 30, 10, 15
ENDED = ("stopped", "finished", "failed")


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


class Run:
    """A folder with a trainctl.toml, and the commands for it."""

    def __init__(self, trainctl: str, environment: dict[str, str], folder: Path, settings: dict[str, Any]) -> None:
        self.trainctl, self.folder = trainctl, folder
        self.place: dict[str, Any] = {"cwd": folder, "env": environment}
        shutil.copytree(JOBS, folder, ignore=shutil.ignore_patterns("__pycache__"))
        lines = (f"{key} = {toml(value)}\n" for key, value in settings.items())
        (folder / "trainctl.toml").write_text("".join(lines))

    def do(self, *words: str) -> str:
        return output_of([self.trainctl, *words], **self.place)

    def ask(self, *words: str) -> Any:
        """Runs a command and returns its JSON output, whatever its exit status."""
        done = call([self.trainctl, *words, "--json"], **self.place)
        expect(done.stdout, f"`trainctl {shlex.join(words)}` exited {done.returncode}: {done.stderr}")
        return json.loads(done.stdout)

    def status_when(self, what: str, holds: Callable[[Any], object]) -> Any:
        def look() -> Any:
            status = self.ask("status")
            if holds(status):
                return status
            expect(status["state"] not in ENDED, f"the run is {status['state']}, with no {what}:\n{self.tail()}")
            return None

        return wait_for(what, look)

    def start_and_hold(self) -> Any:
        (self.folder / "hold").touch()
        self.do("start")
        return self.status_when(
            f"step {HOLD_AT}",
            lambda status: (status["step"] or 0) >= HOLD_AT and status["checkpoint_step"] and status["ranks"],
        )

    def release(self) -> None:
        (self.folder / "hold").unlink()

    def ended(self) -> Any:
        return self.status_when("end", lambda status: status["state"] in ENDED and not status["supervisor_pid"])

    def finished(self, attempt: int) -> None:
        status = self.ended()
        found = (status["state"], status["attempt"], status["checkpoint_step"])
        expect(found == ("finished", attempt, STEPS), f"its state, attempt and checkpoint are {found}:\n{self.tail()}")

    def log(self, attempt: int) -> str:
        return self.do("logs", "--attempt", str(attempt))

    def tail(self) -> str:
        return call([self.trainctl, "logs", "-n", "40"], **self.place).stdout

    def losses(self, attempt: int) -> dict[int, str]:
        return {int(step): loss for step, loss in re.findall(r"(?m)^step (\d+)/\d+ loss (\S+)", self.log(attempt))}

    def resumed_exactly(self, after: int, reference: dict[int, str]) -> None:
        self.finished(attempt=2)
        found, wanted = self.losses(2), {step: loss for step, loss in reference.items() if step > after}
        expect(wanted and found == wanted, f"after step {after} the losses are {found}, and not {wanted}")

    def accepted(self, *options: str) -> list[str]:
        """Runs `check`, which must pass, and returns its warnings."""
        report = self.ask("check", *options)
        expect(report["ok"], f"`check` refuses: {report['problems']}")
        return list(report["warnings"])

    def refused(self, words: str) -> str:
        report = self.ask("check")
        problems = [problem for problem in report["problems"] if words in problem]
        expect(problems and not report["ok"], f"`check` has no problem with {words!r}: {report}")
        return str(problems[0])

    def explained(self, wanted: str) -> None:
        said = self.ask("explain")
        evidence = "\n".join(said["evidence"])
        expect(said["class"] == wanted, f"`explain` says {said['class']}, and not {wanted}, of:\n{evidence}")

    def hang_report(self) -> str:
        reports = list(self.folder.glob(".runtime/trainctl/attempts/1-*/node0/hang.txt"))
        expect(reports, "there is no hang.txt")
        return reports[0].read_text()

    def end(self) -> None:
        if self.ask("status")["state"] not in ("new", *ENDED):
            call([self.trainctl, "kill"], **self.place)
            self.ended()
