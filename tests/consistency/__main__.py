"""The suite's chores: `python -m tests.consistency unreached [REGEX]`, or `... index`."""

import argparse
import re
import sys

from tests.consistency import opinfo, sources


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.consistency")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("index", help="rewrite the list of what OpInfo calls, for a new PyTorch")
    unreached = commands.add_parser("unreached", help="list the overloads that have no sample")
    unreached.add_argument("pattern", nargs="?", default="", help="of a module or an overload")
    options = parser.parse_args()
    if options.command == "index":
        opinfo.write_index()
        return 0
    lines = {
        op: f"{sources.families(op)[0]} {op}" for op in sources.subjects() if sources.is_ours(op)
    }
    chosen = [op for op, line in lines.items() if re.search(options.pattern, line)]
    missing = [
        f"{sources.families(op)[0]}: {op._schema}" for op in chosen if not sources.is_reached(op)
    ]
    print(*sorted(missing), f"{len(missing)} of {len(chosen)} overloads have no sample", sep="\n")
    return int(bool(missing))


if __name__ == "__main__":
    sys.exit(main())
