from __future__ import annotations

from typing import Annotated

import typer

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.cli.common import warn
from slurm_gpuhealth.cli.head import head_archive
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.fleet.history import checked_serial
from slurm_gpuhealth.fleet.rma import write
from slurm_gpuhealth.fleet.rma_case import of_node, of_serial
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.text import one_line


def rma(
    context: typer.Context,
    node: Annotated[
        str | None, typer.Argument(metavar="NODE", help="The node. It can be left out with --serial.")
    ] = None,
    gpu: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only this GPU, by nvidia-smi's number.")] = None,
    serial: Annotated[
        str | None, typer.Option(metavar="SERIAL_OR_UUID", help="Only this GPU, also after it has been removed.")
    ] = None,
    output: Annotated[
        str | None, typer.Option(metavar="DIR", help="The directory to create. By default ./rma-NODE-TIME.")
    ] = None,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    if node is None and serial is None:
        raise UsageError("say which GPUs the RMA is for: name a node, or give --serial")
    if gpu is not None and serial is not None:
        raise UsageError("--gpu and --serial do not go together; choose one")
    serial = serial if serial is None else checked_serial(serial)
    transport = common.connect(context, config)
    with head_archive(transport) as archive:
        case = of_serial(transport, archive, serial, node) if serial else of_node(transport, archive, node or "", gpu)
        report = write(transport, archive, case, output)
    if as_json:
        common.print_json(**report._asdict())
    else:
        print(f"Wrote {one_line(report.directory, 1000)}:", *report.files, sep="\n  ")
        for note in report.notes:
            warn(f"{report.node}: {note}")
    common.leave(Status.UNKNOWN if report.error else Status.OK)
