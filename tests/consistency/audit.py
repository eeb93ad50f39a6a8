"""Runs an overload's trials, and holds their outcomes against the known failures."""

import collections
import dataclasses
import itertools
import os
import shlex
import subprocess

from onnxscript_ops import targets
from tests.consistency import untraceable
from tests.consistency.calls import dtype_name
from tests.consistency.plan import Plan, Selection
from tests.consistency.trials import pytorch_can_trace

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
    #: The untraceable calls by mode, as `untraceable.txt` has them.
    untraceable: dict = dataclasses.field(default_factory=dict)
    #: Where that list is wrong.
    misfiled: list = dataclasses.field(default_factory=list)


def audit(op, runner, selection, rows):
    rows = [row for row in rows if row.holds_on(runner.runtime.platform)]
    skips = [row for row in rows if row.failure is None]
    plan, findings, outcomes = Plan(op, selection, runner.newest_opset), Findings(), {}

    def run(batch):
        fresh = [trial for trial in batch if trial not in outcomes]
        for trial, outcome in zip(fresh, runner.run(fresh) if fresh else ()):
            outcomes[trial] = outcome
            findings.exercised += outcome.is_verdict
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

    def gets_a_verdict(trial):
        run([trial])
        return outcomes[trial].is_verdict

    skipped = 0
    for batch in plan.batches():
        skipped += sum(map(is_skipped, batch))
        run([trial for trial in batch if not is_skipped(trial)])
    findings.exercised += skipped
    for mode in plan.modes:
        chosen = {trial: outcome for trial, outcome in outcomes.items() if trial.mode == mode}
        lost = {trial: outcome for trial, outcome in chosen.items() if not outcome.is_verdict}
        if lost:
            findings.untraceable[mode] = sorted({_label(trial.call) for trial in lost})
        if lost and lost == chosen and not selection.is_narrowed:
            if not any(map(gets_a_verdict, itertools.filterfalse(is_skipped, plan.spares(mode)))):
                findings.untraceable[mode] = untraceable.ALL
        is_listed_run = selection == Selection() and not skipped
        if text := _misfiled(op, mode, findings.untraceable.get(mode, []), lost, is_listed_run):
            findings.misfiled.append(text)
    for row in rows:
        if op in row.ops and not (row.reported or selection.is_narrowed or selection.seed):
            if text := complaint(row):
                findings.stale.append(f"The row {row.reason!r} {text}: narrow it or delete it.")
    return findings


def _label(call):
    return f"{dtype_name(call.dtype)}:{call.sample}"


def _misfiled(op, mode, found, lost, is_listed_run):
    """What is wrong with the calls that were `found` untraceable, whose trials are `lost`.

    The run that the list was made from must match it. Any other meets other samples, and may lose
    only those that PyTorch cannot capture without us either.
    """
    listed = untraceable.listed(op).get(mode, [])
    if found == listed:
        return ""
    if found != untraceable.ALL and not (is_listed_run and untraceable.is_for_this_pytorch()):
        lost = {trial: lost[trial] for trial in lost if not listed and pytorch_can_trace(trial)}
        if not lost:
            return ""
    lines = [
        f"Untraceable in {mode} mode: {' '.join(found) or 'none'}. "
        f"Listed: {' '.join(listed) or 'none'}. If that is right, run `nox -s untraceable`."
    ]
    for trial, outcome in list(lost.items())[:1]:
        lines += [f"    {trial.call}", f"    {outcome.message}"]
    return "\n".join(lines)


def report(findings, runtime_spec, target):
    lines = [*findings.stale, *findings.misfiled]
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
