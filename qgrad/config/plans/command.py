"""The command line of `qgrad plan`."""

import argparse
import os
import shlex
from pathlib import Path

from qgrad.config.plans.files import ORIGIN, check_target
from qgrad.config.plans.trained import plan_trained
from qgrad.config.plans.training import Planner
from qgrad.errors import SettingError
from qgrad.planning.fitting import Bits
from qgrad.planning.search import USUAL_RUNS

_TRAINING = ("bits", "within")
_GOES_WITH = {"formats": ("budget",), "runs": ("within",), "runs_dir": _TRAINING, "config_dir": _TRAINING}


def _parser() -> argparse.ArgumentParser:
    description = "Find the formats that a task's tensors need, and write them to an experiment file."
    parser = argparse.ArgumentParser("qgrad plan", description=description)
    parser.add_argument("task", nargs="*", metavar="KEY=VALUE", help="the task; for --budget, a finished run's folder")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--bits", metavar="N|ROLE=N,...", help="these word lengths, with ranges from one float run")
    goal.add_argument("--within", type=float, metavar="POINTS", help="the fewest bits that score so close to float")
    goal.add_argument("--budget", type=float, metavar="BITS", help="formats for trained weights, at this mean size")
    parser.add_argument("--formats", metavar="NAME,...", help="those that --budget chooses among")
    parser.add_argument("--runs", type=int, metavar="N", help=f"the most training runs of --within: {USUAL_RUNS}")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="by default conf/experiment/plan.yaml")
    parser.add_argument("--runs-dir", type=Path, metavar="DIR", help="for the training runs: multirun/plan")
    parser.add_argument("--config-dir", "-cd", help="a folder with more configs")
    return parser


def plan_command(arguments: list[str]) -> None:
    """Plan, print the table, and write the file."""
    options = _parser().parse_intermixed_args(arguments)
    goal = next(name for name in ("bits", "within", "budget") if getattr(options, name) is not None)
    for flag, goals in _GOES_WITH.items():
        if getattr(options, flag) is not None and goal not in goals:
            raise SettingError(f"--{flag.replace('_', '-')} has no meaning beside --{goal}.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise SettingError("qgrad plan runs in one process. Start it without torchrun; its plan runs on any number.")
    path, origin = options.output or Path("conf/experiment/plan.yaml"), f"{ORIGIN} {shlex.join(arguments)}"
    check_target(path)
    if goal == "budget":
        print(plan_trained(options.task, options.budget, options.formats, path, origin))
    else:
        if stray := [word for word in options.task if "=" not in word and not word.startswith("~")]:
            raise SettingError(f"--{goal} takes a task as KEY=VALUE, not '{stray[0]}'. A run folder is for --budget.")
        bits = None if options.bits is None else _bits(options.bits)
        planner = Planner(options.task, options.config_dir, options.runs_dir or Path("multirun/plan"))
        runs = USUAL_RUNS if options.runs is None else options.runs
        plan = planner.within(options.within, runs) if bits is None else planner.by_bits(bits)
        planner.write(plan, path, [origin, f"{plan.bits_per_value():.3g} bits a value.", *plan.remarks])
        print(f"\n{plan}")
    print(f"\nPlan: {path}\n{_how_to_run(path)}")


def _bits(text: str) -> Bits:
    """Such as 8, weight=6,activation=8, or 8,weight=12."""
    pairs = [part.strip().rpartition("=")[::2] for part in text.split(",")]
    if not all(width.isdecimal() for _, width in pairs) or len(dict(pairs)) < len(pairs):
        raise SettingError(f"--bits {text} must be a word length, or one for each role, as in weight=6,activation=8.")
    return {role or "default": int(width) for role, width in pairs}


def _how_to_run(path: Path) -> str:
    if path.parent.name != "experiment":
        return f"To run it, move it to conf/experiment/, and then: qgrad --config-dir conf experiment={path.stem}"
    return f"To run it: qgrad --config-dir {shlex.quote(str(path.parent.parent))} experiment={path.stem}"
