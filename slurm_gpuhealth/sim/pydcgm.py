"""A stand-in for the part of pydcgm that reads health. NVIDIA's own bindings are not on PyPI."""

from __future__ import annotations

import time
from types import SimpleNamespace as Struct
from typing import Any

from slurm_gpuhealth.sim import dcgm_health
from slurm_gpuhealth.sim.machine import Machine

ALL_GPUS = 0x7FFFFFFF


class Handle:
    def __init__(self, node_dir: str, ipAddress: str | None = None, timeoutMs: int = 0) -> None:
        self.machine, self.embedded = Machine(node_dir), ipAddress is None
        while self.machine.hardware.dcgm.hangs:
            time.sleep(0.1)
        if not self.embedded and not self.machine.hardware.dcgm.engine:
            raise ConnectionError("Host engine connection invalid/disconnected")

    def GetSystem(self) -> Any:
        gpus = self.machine.hardware.by_dcgm_id()

        def attributes(gpu: int) -> Any:
            return Struct(identifiers=Struct(uuid=gpus[gpu].uuid))

        return Struct(discovery=Struct(GetAllSupportedGpuIds=lambda: list(gpus), GetGpuAttributes=attributes))

    def Shutdown(self) -> None:
        pass


class Group:
    def __init__(self, handle: Handle, groupId: int | None = None, **own_group: object) -> None:
        self._handle, self.health = handle, self
        if groupId != ALL_GPUS:
            with handle.machine.changing() as hardware:
                hardware.dcgm.groups += 1

    def Get(self) -> int:
        return self._handle.machine.hardware.dcgm.watches

    def Set(self, mask: int, microseconds: int, seconds: float) -> None:
        dcgm_health.set_watches(self._handle.machine, mask)

    def Check(self) -> Any:
        """With no watches, or an engine of its own, it finds nothing. The array is longer than its count."""
        found = dcgm_health.incidents(self._handle.machine.hardware) if self.Get() and not self._handle.embedded else ()
        listed = [
            Struct(
                health=20 if i.failed else 10,
                error=Struct(msg=i.text, code=i.code),
                entityInfo=Struct(entityGroupId=0 if i.gpu is None else 1, entityId=i.gpu or 0),
            )
            for i in found
        ]
        return Struct(incidentCount=len(listed), incidents=[*listed, None])
