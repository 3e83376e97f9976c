"""Run benchmark suites. A suite is a module with a `run(data)` function, in an area's folder."""

import argparse
import subprocess
import sys
from importlib import import_module
from pathlib import Path

SUITES = sorted(
    f"{path.parent.name}.{path.stem}"
    for path in Path(__file__).parent.glob("*/*.py")
    if "\ndef run(" in path.read_text()
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    choices = f"any of {', '.join(SUITES)}, or either half of a name; default: all"
    parser.add_argument("names", nargs="*", help=choices)
    parser.add_argument("--data", type=Path, help="folder of real data; see docs/benchmarks.md")
    args = parser.parse_args()
    suites = [] if args.names else SUITES
    for name in args.names:
        if not (found := [x for x in SUITES if name in (x, *x.split("."))]):
            parser.error(f"no such suite: {name}")
        suites += found
    if len(suites) == 1:
        import_module(f"benchmarks.{suites[0]}").run(args.data)
        return
    data = ["--data", str(args.data)] if args.data else []
    for suite in suites:  # a process each: one suite's threads and memory would slow the next
        subprocess.run([sys.executable, "-m", "benchmarks", suite, *data], check=True)


if __name__ == "__main__":
    main()
