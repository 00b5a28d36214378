"""The commands that operators run as root through sudo. etc/operators/gpuhc-operator starts this module.

Each is gpuhc's own command, with every parameter taken away that is not listed here. List none that names a file, a
program or a variable, since an operator would become root through it.
"""

from __future__ import annotations

import sys
from typing import Any

import typer

from slurm_gpuhealth.cli import help_text
from slurm_gpuhealth.cli.main import GROUPS, load_command, run

# An option by its long name, and an argument as --help shows it.
ALLOWED = {
    "status": "NODES --partition --state --problems --gpus --watch --interval --json",
    "history": "NODES --partition --since --serial --dry-run --summary --limit --csv --json",
    "job": "ID --json",
    "doctor": "NODES --partition --json",
    "note": "NODES TEXT --clear --json",
    "drain": "NODES --reason --take-over --json",
    "resume": "NODES --reason --take-over --relearn --json",
    "requalify": "NODES --partition --drained --level --repair --no-resume --take-over --force --detach --json",
    "pause": "NODES --for --json",
    "unpause": "NODES --json",
    "bench": "NODES --partition --tests --duration --drain --afresh --json",
    "fabric": "NODES --partition --duration --wait --drain --json",
}


def name_of(parameter: Any) -> str:
    return str(parameter.opts[0] if parameter.param_type_name == "option" else parameter.metavar)


class _OperatorGroup(help_text.Group):
    headings = GROUPS

    def list_commands(self, ctx: object) -> list[str]:
        return list(ALLOWED)

    def get_command(self, ctx: object, cmd_name: str) -> Any:
        if cmd_name not in ALLOWED:
            return None
        command = load_command(cmd_name)
        # The parser then refuses the others in any spelling, and the command gets their defaults.
        command.params = [one for one in command.params if name_of(one) in ALLOWED[cmd_name].split()]
        return command


app = typer.Typer(cls=_OperatorGroup, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _root() -> None:
    """The daily commands of gpuhc, for operators. Run them with sudo.

    Exit codes: 0 ok, 1 warning, 2 failure, 3 unknown.
    """


def main() -> int:
    return run(app, "gpuhc-operator", "gpuhc-operator --help and COMMAND --help list what operators may use")


if __name__ == "__main__":
    sys.exit(main())
