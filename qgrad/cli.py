"""The `qgrad` command."""

import argparse
import errno
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from qgrad.analysis.findings.verdict import explanations
from qgrad.codecs.names.catalogue import describe_formats
from qgrad.common.files import is_out_of_room
from qgrad.config.building.job import build_job
from qgrad.config.compose import COMPOSITION_ERRORS, compose, explain, prepare, warn_of_overlays
from qgrad.config.imports import load_imports
from qgrad.config.launch import JobFailed, launch
from qgrad.config.plans.command import plan_command
from qgrad.config.resolve import resolve
from qgrad.config.stored.command import evaluate
from qgrad.config.stored.exporting import export_command
from qgrad.config.sweeps.agent import as_overrides
from qgrad.doctor import examine
from qgrad.errors import SettingError, nearest
from qgrad.training.console import plain_warnings


class _ProbeFailed(Exception):
    """`qgrad doctor` has found a wrong kernel, and has already said which."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return the exit status: 2 for a bad setting, 1 for a failed job or check."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or not arguments[0].isidentifier() or arguments[0] in ("eval", "sites"):
        arguments = as_overrides(arguments)
    overrides = _overrides(arguments[2:] if arguments[:1] == ["eval"] else arguments)
    try:
        try:
            with plain_warnings():
                # Their arguments are folders, whose names may hold an equals sign.
                if arguments[:1] not in (["report"], ["explain"], ["export"]):
                    prepare(overrides, _config_dir(arguments))
                    warn_of_overlays(overrides, _config_dir(arguments))
                _dispatch(arguments)
        except COMPOSITION_ERRORS as error:
            raise explain(error, overrides) from None
    except SettingError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except _ProbeFailed:
        return 1
    except JobFailed:
        print("error: Not every job of the sweep ran to its end; the reasons are above.", file=sys.stderr)
        return 1
    except OSError as error:
        if error.filename and error.errno in (errno.EEXIST, errno.ENOTDIR, errno.EACCES, errno.EROFS):
            print(f"error: {error.filename} cannot be used: {error.strerror}.", file=sys.stderr)
            return 1
        if not is_out_of_room(error):
            raise
        print(f"error: {error}. The last checkpoint is kept. Make room, then resume the run.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The metrics and the last checkpoint are kept.", file=sys.stderr)
        return 130
    return 0


def _overrides(arguments: list[str]) -> list[str]:
    return [argument for argument in arguments if not argument.startswith("-") and "=" in argument]


def _config_dir(arguments: list[str]) -> str | None:
    words = [word for argument in arguments for word in (argument.split("=", 1) if argument[:1] == "-" else [argument])]
    return next((value for flag, value in itertools.pairwise(words) if flag in ("--config-dir", "-cd")), None)


def _dispatch(arguments: list[str]) -> None:
    commands = {"sites": _sites, "report": _report, "formats": _formats, "doctor": _doctor}
    commands |= {"eval": _eval, "explain": _explain, "export": export_command, "plan": plan_command}
    if not arguments or not arguments[0].isidentifier():
        launch(arguments)
    elif arguments[0] in commands:
        commands[arguments[0]](arguments[1:])
    else:
        raise SettingError(
            f"'{arguments[0]}' is neither a command nor KEY=VALUE. {nearest(arguments[0], commands)}"
            f"Commands: {', '.join(commands)}. Without one, qgrad trains."
        )


def _eval(arguments: list[str]) -> None:
    description = "Score a finished run again, under other codecs or on other data. It takes -m and Hydra's flags."
    parser = argparse.ArgumentParser("qgrad eval", "%(prog)s DIR [KEY=VALUE ...]", description)
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or a model file in one")
    flags = list(itertools.takewhile(("-m", "--multirun").__contains__, arguments))
    folder, rest = parser.parse_args(arguments[len(flags) :][:1]).folder, [*flags, *arguments[len(flags) + 1 :]]
    evaluate(Path(folder).expanduser(), rest, _overrides(rest), _config_dir(rest))


def _sites(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("qgrad sites", description="Show what would be quantized, without training.")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config-dir", "-cd", help="a folder with more configs")
    options = parser.parse_intermixed_args(arguments)
    config = resolve(compose(options.overrides, options.config_dir), options.overrides)
    load_imports(config["imports"])
    job, _ = build_job(config, shows_a_pass=True)
    print(job.sites)


def _report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("qgrad report", description="Tabulate and plot a run or a sweep.")
    parser.add_argument("sources", nargs="+", metavar="DIR", help="a folder with runs, or wandb:ENTITY/PROJECT")
    parser.add_argument("--output", "-o", metavar="FILE", help="the page to write; by default DIR/report.html")
    parser.add_argument("--by", type=_keys, metavar="KEY,...", help="the settings that name a config")
    parser.add_argument("--over", type=_keys, default=["seed"], metavar="KEY,...", help="the settings to pool: seed")
    parser.add_argument("--group", help="only the runs of this sweep")
    parser.add_argument("--baseline", metavar="LABEL", help="the config that curves are set against; by default float")
    options = vars(parser.parse_intermixed_args(arguments))
    from qgrad.analysis import report  # training should not wait for pandas and matplotlib

    sources = options.pop("sources")
    print(f"Report: {report(sources[0] if len(sources) == 1 else sources, **options)}")


def _explain(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("qgrad explain", description="Say what went wrong in a run, and what to try.")
    parser.add_argument("sources", nargs="+", metavar="DIR", help="a run, a folder with runs, or wandb:ENTITY/PROJECT")
    parser.add_argument("--json", action="store_true", help="print the findings as a JSON list")
    parser.add_argument("--group", help="only the runs of this sweep")
    options = parser.parse_intermixed_args(arguments)
    runs = explanations(options.sources, options.group)
    if options.json:
        print(json.dumps([finding.plain() for run in runs for finding in run.findings], indent=2))
    else:
        print(
            "\n\n".join(f"== {run.record.location} ({run.record.name})\n" * (len(runs) > 1) + str(run) for run in runs)
        )


def _keys(text: str) -> list[str]:
    return [key.strip() for key in text.split(",")]


def _formats(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("qgrad formats", description="Show the range, step and bits of formats.")
    parser.add_argument("names", nargs="*", metavar="NAME", help="a short name; by default the common ones")
    names = [name for name in parser.parse_args(arguments).names if not name.startswith("imports=")]
    print(describe_formats(names))


def _doctor(arguments: list[str]) -> None:
    description = "Show the devices and their back ends, check every kernel, and time the common codecs."
    argparse.ArgumentParser("qgrad doctor", description=description).parse_args(arguments)
    if not examine(lambda text: print(text, flush=True)):
        raise _ProbeFailed
