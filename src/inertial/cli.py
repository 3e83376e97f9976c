"""The `inertial` command: parsing and printing. Each command imports only what it needs."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from inertial.solve.compare import Record
    from inertial.solve.examples import Example
    from inertial.theory import Analysis, Forecast

T = TypeVar("T")

_METHODS = ("gradient-descent", "heavy-ball", "nesterov", "adam", "nadam")
_PROBLEMS = "worked-example, valley, noisy-valley, plateau, bumpy-slope, rosenbrock, cycle"
_MATRIX = "a symmetric positive definite matrix (.mtx, .mtx.gz, .npy or .npz)"
_MOTIONS = {
    "overdamped": "overdamped (creeps in from one side)",
    "critical": "critically damped",
    "underdamped": "underdamped (rings)",
    "alternating": "alternating (changes side at every step)",
    "unstable": "unstable",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe has no Greek letters
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `inertial ... | head`; the flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        cause = " ".join(str(error).split()) or "out of memory"
        print(f"inertial {args.command}: error: {cause}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="inertial", description="Understand and tune momentum methods.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., Any]:
        name = run.__name__.removeprefix("_")
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command(_analyze, "print the best settings for a quadratic, and judge your own")
    add("matrix", nargs="?", help=_MATRIX)
    add("--kappa", type=float, help="the condition number L/mu; alone, it means mu = 1")
    add("--mu", type=float, help="the smallest curvature")
    add("--L", type=float, help="the largest curvature")
    add("--lr", type=float, help="a learning rate to judge")
    add("--momentum", type=float, help="its momentum (default: 0)")
    add("--method", choices=_METHODS, help="its method (default: heavy-ball)")
    add("--tol", type=float, default=1e-6, help="the share of the error to reach (default: 1e-6)")
    add("--json", action="store_true", help="print JSON")

    add = command(_compare, "run each method on a problem, beside the predicted steps")
    add("problem", nargs="?", default="valley", help=f"{_PROBLEMS}; or {_MATRIX}. Default: valley")
    add("--kappa", type=float, help="the valley's condition number (default: 100)")
    add("--lr", type=float, help="use this learning rate for every method")
    add("--momentum", type=float, help="use this momentum for heavy ball and Nesterov")
    add("--tol", type=float, help="the share of the error to reach")
    add("--max-steps", type=int, help="the most steps for each method")
    add("--plot", metavar="FILE", type=Path, help="save a figure (.png, .svg or .pdf)")
    add("--json", action="store_true", help="print JSON")

    add = command(_explore, "open a window and drag the learning rate, momentum and conditioning")
    add("--kappa", type=float, help="the condition number to start at")
    add("--lr", type=float, help="the learning rate to start at; the largest curvature is 1")
    add("--momentum", type=float, help="the momentum to start at")
    add("--method", choices=("heavy-ball", "nesterov"), help="the method to start with")
    return parser


def _analyze(args: argparse.Namespace) -> None:
    from inertial import theory

    if args.method and args.lr is None:
        raise ValueError("--method names the method that --lr is judged for; give --lr too")
    mu, L = _curvatures(args)
    method = args.method or "heavy-ball"
    analysis = theory.analyze(mu, L, args.lr, args.momentum, method, tol=args.tol)
    if args.json:
        _print_json(asdict(analysis))
    else:
        _print_analysis(analysis)


def _curvatures(args: argparse.Namespace) -> tuple[float, float]:
    from inertial import theory

    given = _given(args, "kappa", "mu", "L")
    if args.matrix and not given:
        return _from_file(args.matrix, theory.curvature_range)
    if args.matrix or not (len(given) == 2 or list(given) == ["kappa"]):
        raise ValueError("give a matrix file, or --kappa, or two of --mu, --L and --kappa")
    _check_kappa(args.kappa)
    if args.L is None:
        mu = given.get("mu", 1.0)
        return mu, mu * args.kappa
    return (args.L / args.kappa if args.mu is None else args.mu), args.L


def _compare(args: argparse.Namespace) -> None:
    from inertial.solve.compare import adjusted, compare
    from inertial.solve.examples import EXAMPLES, from_matrix, valley

    if args.plot:  # before the runs, which may be long
        from inertial.plot.comparison import check_destination, comparison

        check_destination(args.plot)
    if args.kappa is not None:
        if args.problem != "valley":
            raise ValueError("--kappa applies only to the problem 'valley'")
        _check_kappa(args.kappa)
        problem = valley(args.kappa)
    elif args.problem in EXAMPLES:
        problem = EXAMPLES[args.problem]()
    elif Path(args.problem).suffix:
        problem = _from_file(args.problem, from_matrix)
    else:
        raise ValueError(f"no problem is named {args.problem!r}; give {_PROBLEMS} or a matrix file")
    problem = adjusted(problem, **_given(args, "lr", "momentum", "tol", "max_steps"))
    runs = compare(problem)
    if args.json:
        bulky = ("losses", "path")
        rows = [{key: v for key, v in vars(run).items() if key not in bulky} for run in runs]
        _print_json(
            {
                "problem": args.problem,
                "tol": problem.tol,
                "max_steps": problem.max_steps,
                "runs": rows,
            }
        )
    else:
        _print_comparison(problem, runs)
    if args.plot:
        comparison(problem, runs).savefig(args.plot)


def _explore(args: argparse.Namespace) -> None:
    from inertial.plot.explorer import explore, show

    show(explore(**_given(args, "kappa", "lr", "momentum", "method")))


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _check_kappa(kappa: float | None) -> None:
    if kappa is not None and not 1 <= kappa < math.inf:
        raise ValueError(f"--kappa must be finite and at least 1; got {kappa}")


def _from_file(path: str, use: Callable[[Any], T]) -> T:
    from inertial.theory import read_matrix

    try:
        return use(read_matrix(path))
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _print_analysis(analysis: "Analysis") -> None:
    kappa = analysis.kappa
    print(f"mu = {analysis.mu:.6g}, L = {analysis.L:.6g}, kappa = {kappa:.6g}\n")
    _print_table(
        ["method", "best lr", "best momentum", "rate", "steps", "peak"],
        [
            [
                best.method,
                _setting(best.lr, kappa),
                _setting(best.momentum, kappa),
                _rate(best.rate),
                _count(best.steps),
                f"{best.peak:.3g}",
            ]
            for best in analysis.best.values()
        ],
    )
    print(f"\nsteps: until the error stays under {analysis.tol:g} of its start.")
    print("peak: the largest error on the way, as a multiple of the start.")
    if analysis.given:
        _print_verdict(analysis.given, analysis.better, kappa)


def _print_verdict(given: "Forecast", better: "Forecast | None", kappa: float) -> None:
    verdict = "stable" if given.stable else "unstable"
    print(f"\n{given.method} with lr {given.lr} and momentum {given.momentum} is {verdict}.")
    steps = _count(given.steps) if given.steps < math.inf else "too many to count"
    lines = {
        "limit": f"lr < {given.max_lr:.6g} at this momentum",
        "rate": f"{_rate(given.rate)} a step",
        "steps": f"{steps}, with a peak of {given.peak:.3g}" if given.stable else "never",
        "at mu": _MOTIONS[given.regime_at_mu],
        "at L": _MOTIONS[given.regime_at_L],
        "window": f"{given.window:.4g}, for an effective lr of {given.effective_lr:.4g}",
        "better": (
            f"lr {_setting(better.lr, kappa)} and momentum {_setting(better.momentum, kappa)}: "
            f"{_count(better.steps)} steps"
            if better
            else "the setting with the best rate takes no fewer steps"
        ),
    }
    for name, text in lines.items():
        print(f"  {name:<8}{text}")


def _print_comparison(problem: "Example", runs: Sequence["Record"]) -> None:
    from inertial.solve.compare import shortfall

    kappa = max(problem.curvatures) / min(problem.curvatures)
    print(f"{problem.summary}.\n")
    _print_table(
        ["method", "lr", "momentum", "predicted", "measured", "gradients", "last error"],
        [
            [
                run.method,
                _setting(run.lr, kappa),
                _setting(run.momentum, kappa),
                _count(run.predicted),
                {"converged": _count(run.measured), "unfinished": f"> {problem.max_steps:,}"}.get(
                    run.outcome, run.outcome
                ),
                _count(run.gradients),
                f"{run.error:.2g}",
            ]
            for run in runs
        ],
    )
    print(f"\nSteps until the distance to the minimum stays under {problem.tol:g} of its start.")
    if problem.caveat:
        print(problem.caveat)
    if cause := shortfall(problem, runs):
        print(f"{cause}\nRaise --max-steps to let them run on.")


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for name, *cells in (header, *rows):
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _print_json(report: object) -> None:
    # JSON has no infinity or NaN; a round trip turns them into null.
    print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2))


def _setting(value: float | None, kappa: float) -> str:
    """Enough digits to be typed back in: the best settings are within 1/κ of being unstable."""
    return "-" if value is None else f"{value:.{min(17, 5 + round(math.log10(kappa)))}g}"


def _rate(rate: float) -> str:
    """Three digits of its distance from 1."""
    distance = min(0.1, abs(1 - rate) or 1)
    return f"{rate:.{min(17, 2 - math.floor(math.log10(distance)))}g}"


def _count(steps: float | None) -> str:
    if steps is None:
        return "-"
    if steps == math.inf:
        return "never"
    return f"{steps:,}" if steps < 1e8 else f"{steps:.3g}"
