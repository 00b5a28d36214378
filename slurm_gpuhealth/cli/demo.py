from __future__ import annotations

from typing import Annotated

import typer


def demo(shell: Annotated[bool, typer.Option("--shell", help="End in a shell inside the cluster.")] = False) -> None:
    from slurm_gpuhealth.sim.demo import run

    run(shell=shell)
