"""Judge the counters of a network port, by their names in sysfs.

Only the port's own link and card can fail it. A dead peer or a cancelled job raises the counters of loss on
healthy nodes, so those only warn. The thresholds have not been tuned on a real fabric.

RoCE's congestion notifications and out-of-order packets are no fault. Counters that only `ethtool -S` shows, such as
pause storms, are not read.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from slurm_gpuhealth.model.baselines import Baselines
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status
from slurm_gpuhealth.model.readings import Port

_FLAPS = 3  # a port that went down this often since the earlier reading fails
_ANY = 0

# The growth per minute at which each counter warns.
_LINK_ERRORS = {
    "symbol_error": 10,  # InfiniBand
    "port_rcv_errors": 10,
    "link_error_recovery": _ANY,
    "local_link_integrity_errors": _ANY,
    "excessive_buffer_overrun_errors": _ANY,
    "rx_crc_errors": 10,  # RoCE
    "hni_pcs_uncorrected_cw": 10,  # Slingshot
    "pcie_uncorr_err": _ANY,
}
_LOSS = {
    "local_ack_timeout_err": 60,  # RoCE
    "roce_slow_restart": 600,
    "rx_drops": 600,  # EFA
    "retrans_timeout_events": 600,
    "unresponsive_remote_events": 60,
    "impaired_remote_conn_events": 60,
    "rdma_read_wr_err": 60,
    "rdma_write_wr_err": 60,
}
# InfiniBand's error counters have this many bits, and stop at their maximum.
_BITS = {
    "symbol_error": 16,
    "port_rcv_errors": 16,
    "link_downed": 8,
    "link_error_recovery": 8,
    "local_link_integrity_errors": 4,
    "excessive_buffer_overrun_errors": 4,
}


def _warning(check: str, port: Port, summary: str) -> Finding:
    return Finding(check, Status.WARNING, summary, basis=Basis.CIRCUMSTANTIAL, part=port.name)


def _flaps(port: Port, counters: Mapping[str, int], past: Baselines) -> Iterator[Finding]:
    # Slingshot has no count. It keeps the times of the last ten restarts, and each new one overwrites the oldest.
    restarts = sum(past.growth(port.name, name, counters) > 0 for name in counters if name.startswith("time_"))
    if flaps := past.growth(port.name, "link_downed", counters) + restarts:
        found = _warning("ib_flap", port, f"went down {flaps} times")
        yield found._replace(status=Status.FAILURE, remedy=Remedy.RETEST) if flaps >= _FLAPS else found
    elif drops := past.growth(port.name, "carrier_down_count", counters):
        # Changing an interface's MTU or its queues drops the carrier too, so this never fails.
        yield _warning("ib_flap", port, f"lost its carrier {drops} times")


def _growing(port: Port, limits: Mapping[str, int], past: Baselines) -> str:
    rates = {name: past.per_minute(port.name, name, port.counters) for name in limits}
    return ", ".join(name for name, rate in rates.items() if rate and rate >= limits[name])


def judge(port: Port, past: Baselines) -> Iterator[Finding]:
    counters = port.counters or {}
    yield from _flaps(port, counters, past)
    if names := _growing(port, _LINK_ERRORS, past):
        yield _warning("ib_errors", port, f"has growing error counters: {names}")
    if names := _growing(port, _LOSS, past):
        yield _warning("ib_loss", port, f"loses packets, perhaps through a switch or a peer: {names}")
    if names := ", ".join(name for name, bits in _BITS.items() if counters.get(name) == 2**bits - 1):
        yield _warning(
            "ib_counter", port, f"has counters stuck at their maximum until cleared with perfquery -R: {names}"
        )
    # After one unanswered command, the EFA driver sends no more until it is loaded again.
    if counters.get("no_completion_cmds"):
        found = _warning("ib_card", port, "EFA device does not answer commands")
        yield found._replace(status=Status.FAILURE, remedy=Remedy.REBOOT, code="efa")
