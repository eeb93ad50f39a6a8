"""The command line of the consistency suite. It imports little, so that any test starts quickly."""

import argparse
import os
import re
import zlib

import pytest

from tests.consistency import untraceable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the runtimes report their use

DTYPES = """float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64
    complex128""".split()


def _shard(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/8")
    return int(match[1]), int(match[2])


def pytest_addoption(parser):
    add = parser.getgroup("consistency suite").addoption
    add("--runtime", default="onnxruntime", help="NAME[:PROVIDER][@PLACE], as onnxruntime:CUDA")
    add("--target", default="onnxruntime", help="the target that graphs are written for")
    add("--isolate", action="store_true", help="give the runtime a process, to survive a crash")
    add("--full", action="store_true", help="every dtype in every mode at every opset")
    add("--seed", type=int, default=0, help="choose other samples, dtypes and opsets")
    add("--shard", type=_shard, metavar="I/N", help="only the I-th of N shares of the overloads")
    add("--family", metavar="REGEX", help="only overloads translated in such a module of ops/")
    add("--dtype", action="append", default=[], choices=DTYPES, help="only this dtype")
    add("--mode", action="append", default=[], choices=["eager", "static", "dynamic"])
    add("--opset", action="append", default=[], type=int, help="only this opset")
    add("--sample", help="only the sample of this name, as a failure prints it")
    add("--print-rows", action="store_true", help="print rows that would explain the failures")
    add("--update-untraceable", action="store_true", help="rewrite the list of untraceable calls")


def pytest_configure(config):
    other_samples = ("full", "seed", "dtype", "mode", "opset", "sample")
    if config.option.update_untraceable and any(map(config.getoption, other_samples)):
        raise pytest.UsageError(
            f"The list is of the default run's calls: leave out --{', --'.join(other_samples)}."
        )


def pytest_collection_modifyitems(config, items):
    shard, family = config.option.shard, config.option.family
    names = _tests_of_family(family) if family else None

    def is_chosen(item):
        if item.parent.name != "TestOverloads":
            return True
        in_shard = not shard or zlib.crc32(item.name.encode()) % shard[1] == shard[0] - 1
        return in_shard and (names is None or item.name in names)

    if left_out := [item for item in items if not is_chosen(item)]:
        config.hook.pytest_deselected(items=left_out)
        items[:] = filter(is_chosen, items)


def _tests_of_family(pattern):
    from tests.consistency import audit, sources

    return {
        audit.name_of_test(op)
        for op in sources.subjects()
        if any(re.search(pattern, name) for name in sources.families(op) or ["decomposed"])
    }


def pytest_terminal_summary(terminalreporter, config):
    def noted(wanted):
        outcomes = ("passed", "failed", "skipped")
        reports = [report for name in outcomes for report in terminalreporter.getreports(name)]
        properties = [pair for report in reports for pair in getattr(report, "user_properties", ())]
        return [value for name, value in properties if name == wanted]

    if entries := noted("untraceable"):
        untraceable.update({op: calls for entry in entries for op, calls in entry.items()})
    if config.option.print_rows and (rows := sorted(noted("row to add"))):
        terminalreporter.section("rows for tests/consistency/known/, if the runtime is at fault")
        terminalreporter.write_line("\n".join(rows))
