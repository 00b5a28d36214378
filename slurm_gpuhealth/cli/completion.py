from __future__ import annotations

from typing import Annotated, Literal

import typer
from typer._completion_shared import get_completion_script

from slurm_gpuhealth.cli.main import COMPLETE


def completion(
    shell: Annotated[Literal["bash", "zsh", "fish"], typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
) -> None:
    print(get_completion_script(prog_name="gpuhc", complete_var=COMPLETE, shell=shell))
