from __future__ import annotations

import os

import typer

from slurm_gpuhealth import process
from slurm_gpuhealth.cli.common import ConfigOption, node_config
from slurm_gpuhealth.errors import UsageError


def watch(context: typer.Context, config: ConfigOption = None) -> None:
    settings = node_config(context, config, strict=False)
    if not settings.file:
        raise UsageError(
            "the watcher needs the config that the hooks use, and found none; run gpuhc setup, or give --config"
        )
    # A fresh interpreter sheds the command line's imports, which would double its memory.
    argv = process.own_module("node.watch", settings.file, settings.node)
    os.execv(argv[0], argv)
