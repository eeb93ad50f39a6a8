"""Runs an overload's trials, and holds their outcomes against the known failures."""

import collections
import dataclasses
import itertools
import os
import shlex
import subprocess

from onnxscript_ops import targets
from tests.consistency.calls import dtype_name
from tests.consistency.plan import Plan
from tests.consistency.trials import UNTRACEABLE

TEST = "tests/consistency/test_overloads.py::TestOverloads"
#: How many failures of one overload are shown in full.
MOST_SHOWN = 5


def name_of_test(op):
    return "test_" + str(op).replace(".", "_")


@dataclasses.dataclass
class Findings:
    #: Pairs of a trial and its outcome, for the failures that no row explains.
    unexpected: list = dataclasses.field(default_factory=list)
    #: What is wrong with the rows themselves.
    stale: list = dataclasses.field(default_factory=list)
    #: How many trials had a verdict, or were skipped by a row.
    exercised: int = 0


def audit(op, runner, selection, rows):
    rows = [row for row in rows if row.on.includes(runner.runtime.platform)]
    skips = [row for row in rows if row.failure is None]
    plan, findings, outcomes = Plan(op, selection, runner.newest_opset), Findings(), {}

    def run(batch):
        fresh = [trial for trial in batch if trial not in outcomes]
        for trial, outcome in zip(fresh, runner.run(fresh) if fresh else ()):
            outcomes[trial] = outcome
            findings.exercised += outcome != UNTRACEABLE
            if outcome.failed and not any(row.explains(trial, outcome) for row in rows):
                findings.unexpected.append((trial, outcome))

    def is_skipped(trial):
        return any(row.matches(trial) for row in skips)

    def complaint(row):
        """Look for one trial that fails as the row says, beyond those that the run chose."""
        witnesses = [row, *(other for other in rows if other.everywhere)]  # a gap may hide it
        matched = False
        for trial in itertools.chain([t for t in outcomes if row.matches(t)], plan.matching(row)):
            matched = True
            if is_skipped(trial):
                return ""
            run([trial])
            if any(witness.explains(trial, outcomes[trial]) for witness in witnesses):
                return ""
        return "no longer fails in that way" if matched else "matches no sample"

    for batch in plan.batches():
        findings.exercised += sum(map(is_skipped, batch))
        run([trial for trial in batch if not is_skipped(trial)])
    for row in rows:
        if op in row.ops and not row.reported and not selection.is_narrowed:
            if text := complaint(row):
                findings.stale.append(f"The row {row.reason!r} {text}: narrow it or delete it.")
    return findings


def report(findings, runtime_spec, target):
    lines = list(findings.stale)
    for trial, outcome in findings.unexpected[:MOST_SHOWN]:
        lines += [
            f"{outcome.kind} ({trial.mode}, opset {trial.opset}): {trial.call}",
            f"    {outcome.message}",
            f"    {rerun_command(trial, runtime_spec, target)}",
        ]
    if rest := findings.unexpected[MOST_SHOWN:]:
        cells = {f"{dtype_name(trial.call.dtype)} {trial.mode}": None for trial, _ in rest}
        lines.append(f"And {len(rest)} more, in: {', '.join(cells)}")
    return "\n".join(lines)


def rerun_command(trial, runtime_spec, target):
    call = trial.call
    words = ["python", "-m", "pytest", f"{TEST}::{name_of_test(call.op)}"]
    words += [f"--sample={call.sample}", f"--dtype={dtype_name(call.dtype)}"]
    words += [f"--mode={trial.mode}", f"--opset={trial.opset}"]
    words += [f"--runtime={runtime_spec}"] * (runtime_spec != "onnxruntime")
    words += [f"--target={target}"] * (target != targets.DEFAULT_TARGET)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def rows_to_add(findings, platform):
    """Source text of rows that would explain the failures. Their reasons are left to a person."""
    groups = collections.defaultdict(list)
    for trial, outcome in findings.unexpected:
        groups[trial.call.op, outcome.kind, outcome.message.startswith(_DEATHS)].append(trial)
    on = (
        f"On(os={platform.os!r}, cpu={platform.cpu!r}, runtime={platform.runtime!r}, "
        f"version={'==' + platform.version!r}, provider={platform.provider!r})"
    )
    texts = []
    for (op, kind, died), trials in groups.items():
        dtypes = ", ".join(sorted({str(trial.call.dtype) for trial in trials}))
        modes = sorted({trial.mode for trial in trials})
        conditions = f"{op}, on={on}, dtypes=[{dtypes}]"
        conditions += "" if "eager" in modes else f", modes={modes}"
        if died:
            texts.append(f"skip({conditions}, reason=...),")
        elif kind != "error":
            texts.append(f"xfail({conditions}, failure={kind!r}, reason=...),")
    return texts


_DEATHS = ("CrashError", "HangError")
