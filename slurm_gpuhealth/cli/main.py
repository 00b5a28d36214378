"""The gpuhc command, and the one place where errors become messages and exit codes."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer

from slurm_gpuhealth import __version__
from slurm_gpuhealth.cli import help_text, streams
from slurm_gpuhealth.cli.common import ConfigOption, print_json
from slurm_gpuhealth.errors import GpuhcError
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.process import leave_quickly

COMPLETE = "_GPUHC_COMPLETE"  # set by the script of `gpuhc completion`

# The commands, as --help and the man page list them.
GROUPS = {
    "For everyone": ("status", "explain", "demo"),
    "For job owners": ("job", "hang", "stragglers", "preflight", "advise"),
    "For administrators, day to day": (
        *("history", "requalify", "drain", "resume", "note", "pause", "unpause", "report", "rma"),
    ),
    "For testing and changing nodes": ("check", "bench", "fabric", "accept", "maintain"),
    "For setting up": ("selftest", "setup", "doctor", "config", "watch", "completion", "uninstall"),
}
COMMANDS = [name for names in GROUPS.values() for name in names]
# A command is a function, or a group of commands, in the module of the same name. These are the exceptions.
_MODULES = {"drain": "overrides", "resume": "overrides", "unpause": "pause"}
_FIRST_STEPS = [
    ("gpuhc status", "Show the whole reason, and the next step."),
    ("gpuhc history NODE", "Show what happened, and what was tried."),
    ("gpuhc requalify NODE", "Repair and test it, and resume it if it passes."),
    ("gpuhc resume NODE", "Resume it untested. If you use scontrol for that, gpuhc drains the node again."),
]


def load_command(name: str) -> Any:
    found = getattr(import_module(f"slurm_gpuhealth.cli.{_MODULES.get(name, name)}"), name)
    if isinstance(found, typer.Typer):
        return typer.main.get_command(found)
    alone = typer.Typer(add_completion=False, rich_markup_mode=None)
    alone.command(cls=help_text.Command, short_help=help_text.read(name).summary)(found)
    return typer.main.get_command(alone)


class _LazyGroup(help_text.Group):
    """Imports only the command that is run. Importing them all takes longer than most commands do."""

    headings = GROUPS

    def list_commands(self, ctx: object) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: object, cmd_name: str) -> Any:
        # For a misspelt name, Typer suggests one of the commands that it has.
        for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:
            self.add_command(load_command(name))
        return self.commands.get(cmd_name)

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        super().format_help_text(ctx, formatter)
        with formatter.section('If sinfo -R shows a reason that starts with "gpuhc:"'):
            formatter.write_dl(_FIRST_STEPS)


app = typer.Typer(cls=_LazyGroup, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    config: ConfigOption = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """GPU health for Slurm: find a fault, drain the node, repair it, test it, and resume it.

    Exit codes: 0 ok, 1 warning, 2 failure, 3 unknown.
    """
    context.obj = config
    if version:
        print(f"gpuhc {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(Status.UNKNOWN.exit_code)


def _fail(message: str) -> int:
    message = one_line(message, 1000)
    print(f"gpuhc: {message}", file=sys.stderr)
    if "--json" in sys.argv:
        with suppress(GpuhcError):  # it cannot be written
            print_json(status=Status.UNKNOWN, error=message)
    return Status.UNKNOWN.exit_code


def run(program: typer.Typer, name: str, usage_advice: str) -> int:
    """Run the command line, and return the exit code."""
    leave_quickly()
    streams.install()
    try:
        return int(program(prog_name=name, standalone_mode=False, terminal_width=streams.columns()) or 0)
    except GpuhcError as error:
        return _fail(str(error))
    except typer.TyperException as error:
        return _fail(f"{error.format_message().rstrip('.')}; {usage_advice}")
    except Exception as error:
        # Python's own status, 1, would read as a mere warning.
        sys.excepthook(type(error), error, error.__traceback__)
        return _fail(f"crashed: {error!r}")


def main() -> int:
    if COMPLETE in os.environ:
        from typer._completion_classes import completion_init

        completion_init()
    return run(app, "gpuhc", "see gpuhc --help")
