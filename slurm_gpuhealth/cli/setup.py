from __future__ import annotations

import sys
from typing import Annotated

import typer

from slurm_gpuhealth.cli.common import ConfigOption, JsonOption, node_config, print_json
from slurm_gpuhealth.config.settings import DEFAULT_DIR
from slurm_gpuhealth.node.install.setup import install


def setup(
    context: typer.Context,
    directory: Annotated[
        str, typer.Option("--dir", metavar="DIR", help="Where the hooks and their config go.")
    ] = DEFAULT_DIR,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    installed = install(directory, node_config(context, config))
    if as_json:
        print_json(**installed._asdict())
        return
    for hook in installed.hooks:
        print(f"Wrote {hook}")
    print(f"Wrote {installed.config}, with dry_run = true" if installed.config_is_new else f"Kept {installed.config}")
    print("\nPut these in slurm.conf, adding to any PrologFlags and SchedulerParameters that it has:\n")
    print("\n".join(installed.slurm_conf))
    print("\nThen, once every node has the hooks, restart slurmctld and the slurmds.")
    for warning in installed.warnings:
        print(f"gpuhc: warning: {warning}", file=sys.stderr)
