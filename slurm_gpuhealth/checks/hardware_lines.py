"""Faults that the kernel logs without an XID.

Some kernel messages begin with a process name, which a user chooses and which has at most 15 bytes. So
every pattern here is anchored, and fixes more than that many bytes at the start.
"""

from __future__ import annotations

import re
from functools import cache

from slurm_gpuhealth.checks.xid import ADDRESS
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status
from slurm_gpuhealth.model.gpus import Gpu, pci_address
from slurm_gpuhealth.model.value import NamedTuple

_NETWORK_KEYWORDS = ("efa 0000:", "infiniband ", "cxi_")  # the messages of network_lines begin with these
# Any message that a rule can match holds one of these, so that the rest are skipped cheaply.
KEYWORDS = (
    *("NVRM: ", " Error", "mlx5_core ", "mce: ", "EDAC ", " failure", "nvidia", "amdgpu", "atal"),
    *("shut down due", "Shutting down f", "system read-only", " controller", "ready; abort"),
    *_NETWORK_KEYWORDS,
)

_GPU, _PART = f"(?P<gpu>{ADDRESS})", f"(?P<part>{ADDRESS})"
_AER = ": (?:AER: +)?PCIe Bus Error: severity="
_FATAL = r"Uncorrect(?:ed|able) \(Fatal\)"
_MLX5 = f"mlx5_core {_PART}[: ].*"
_MCE = r"mce: \[Hardware Error\]: "
_CHATTER = r"NVRM: (?:GPU\d+ )?\w{10,}"
_FIRMWARE = r"\[Hardware Error\]: event severity: "
_AMD = rf"amdgpu {_PART}: (?:amdgpu: )?(?:\{{\d+\}})?"
_AMD_COUNT = rf"{_AMD}(?:socket: \d+, die: \d+,? )?[1-9]\d* (?:new )?"
_RING_HUNG = r"ring [\w.]{1,30} timeout, signaled"
# Loop devices are left out, since a user's container can mount a damaged image.
_LOCAL_DISK = r"\((?P<part>(?:nvme|md|sd|vd|xvd|dm-)\w{1,20})\)"
_OK, _WARN, _FAIL = Status.OK, Status.WARNING, Status.FAILURE


class Rule(NamedTuple):
    code: str
    status: Status
    remedy: Remedy
    summary: str
    pattern: str
    basis: Basis = Basis.CONCLUSIVE


# The first rule that matches decides.
RULES = (
    Rule("offbus", _FAIL, Remedy.REBOOT, "fell off the bus", rf"NVRM: GPU (?:at )?{_GPU}(?:: GPU)? has fallen off the bus"),
    Rule("offbus", _FAIL, Remedy.REBOOT, "was off the bus when the driver loaded", rf"NVRM: The NVIDIA GPU {_GPU}.{{0,200}}fallen off the bus and is not responding"),
    # The last line of that record, which is all that `grep fallen` leaves.
    Rule("offbus", _FAIL, Remedy.REBOOT, "a GPU was off the bus when the driver loaded", "NVRM: fallen off the bus and is not responding"),
    Rule("rminit", _WARN, Remedy.NONE, "could not start: the host was out of memory", rf"NVRM: (?:GPU {_GPU}: )?RmInitAdapter failed! \(0x[0-9a-f]+:0x51:"),
    Rule("rminit", _FAIL, Remedy.REBOOT, "failed to start", rf"NVRM: (?:GPU {_GPU}: )?RmInitAdapter failed!"),
    # A display card that the driver does not support fails its probe on every node that has one.
    Rule("bind", _FAIL, Remedy.REBOOT, "the driver could not bind it", rf"nvidia: probe of {_GPU} failed with error", Basis.CIRCUMSTANTIAL),
    Rule("bind", _FAIL, Remedy.REBOOT, "the driver could not bind it", rf"nvidia {_GPU}: probe with driver nvidia failed", Basis.CIRCUMSTANTIAL),
    Rule("bind", _FAIL, Remedy.REBOOT, "the driver could not bind a GPU", "NVRM: The NVIDIA probe routine failed for ", Basis.CIRCUMSTANTIAL),
    # A host that passes its GPUs on to virtual machines logs these too.
    Rule("bind", _WARN, Remedy.NONE, "the driver was not given a GPU; another driver may hold it", "NVRM: (?:The NVIDIA probe routine was not called for |No NVIDIA (?:devices|graphics adapter) probed)"),
    Rule("uvm", _FAIL, Remedy.REBOOT, "the driver asks for a reboot", r"(?:NVRM: )?(?:\w+: )?uvm encountered global fatal error"),
    Rule("gone", _FAIL, Remedy.REBOOT, "the driver has lost a GPU", rf"{_CHATTER}.*\[NV_ERR_GPU_IS_LOST\]", Basis.CIRCUMSTANTIAL),
    Rule("nvrm", _WARN, Remedy.NONE, "a program's driver library does not match the kernel module", "NVRM: API mismatch: "),
    Rule("gsp", _WARN, Remedy.RETEST, "had so many GSP firmware timeouts that the driver stopped logging them", rf"NVRM: (?:\w+: )?Rate limiting GSP RPC error prints for GPU at PCI:{_GPU}"),
    Rule("nvlink", _WARN, Remedy.RETEST, "NVLink discovery failed", r"NVRM: (?:GPU\d+ )?knvlinkDiscoverPostRxDetLinks.*failed!"),
    Rule("reset", _WARN, Remedy.RETEST, "the driver reports that a GPU needs a reset", rf"{_CHATTER}.*\[NV_ERR_RESET_REQUIRED\]"),
    Rule("aer", _FAIL, Remedy.REBOOT, "fatal PCIe error", rf"nvidia {_GPU}{_AER}{_FATAL}"),
    Rule("aer", _FAIL, Remedy.REBOOT, "fatal PCIe error", rf"(?:mlx5_core|nvidia-nvswitch) {_PART}{_AER}{_FATAL}"),
    # `pcie_errors` makes a failure of these two if the port is above a GPU.
    Rule("aer_port", _WARN, Remedy.NONE, "fatal PCIe error on a port", rf"pcieport {_PART}(?:{_AER}{_FATAL}|: AER: (?:Multiple )?{_FATAL} error|: DPC: .*ERR_FATAL)"),
    Rule("aer", _WARN, Remedy.RETEST, "cannot recover from a PCIe error", rf"nvidia {_GPU}: (?:AER: )?can't recover"),
    Rule("aer", _WARN, Remedy.NONE, "uncorrected PCIe error", rf"(?:nvidia {_GPU}|[\w-]+ {_PART}){_AER}Uncorrect"),
    Rule("aer", _OK, Remedy.NONE, "corrected PCIe errors", rf"(?:nvidia {_GPU}|[\w-]+ {_PART}){_AER}Correct"),
    # A fault in the cards' firmware can show on the whole fleet at once.
    Rule("mlx5", _FAIL, Remedy.REBOOT, "network card firmware has stopped", rf"{_MLX5}device's health compromised", Basis.CIRCUMSTANTIAL),
    Rule("mlx5", _FAIL, Remedy.REBOOT, "network card has an unrecoverable error", rf"{_MLX5}unrecoverable hardware error"),
    Rule("mlx5", _FAIL, Remedy.REBOOT, "network card does not answer commands", rf"{_MLX5}timeout\. Will cause a leak of a command resource", Basis.CIRCUMSTANTIAL),
    Rule("mlx5", _WARN, Remedy.NONE, "network card reports a cable error", rf"{_MLX5}Port module event\[error\]"),
    Rule("mlx5", _WARN, Remedy.NONE, "network card timed out sending", rf"{_MLX5}TX timeout detected"),
    Rule("mce", _FAIL, Remedy.REPLACE, "uncorrected host memory error", r"EDAC MC\d+: \d+ UE (?!invoked oom-killer)\w.* on .*\bpage:0x"),
    Rule("mce", _FAIL, Remedy.REPLACE, "uncorrected host memory error", r"Memory failure: 0x[0-9a-f]+: (?:recovery action for|Sending SIGBUS|Killing)|mce: Uncorrected hardware memory error"),
    # Bit 61 of the bank's status says that the error was not corrected.
    Rule("mce", _FAIL, Remedy.REBOOT, "uncorrected machine check", rf"{_MCE}CPU \d+: Machine Check Exception: \w+ Bank \d+: [abef][0-9a-f]{{15}}"),
    Rule("mce", _FAIL, Remedy.REBOOT, "uncorrected machine check", rf"{_MCE}Machine check: (?:Processor context corrupt|Action required|Data load in unrecoverable)"),
    # Found in the bank later, most often after the reboot that it caused. Some boards leave harmless ones with bit 60 clear.
    Rule("mce", _WARN, Remedy.RETEST, "an uncorrected machine check was found, probably from the previous boot", rf"{_MCE}CPU \d+: Machine Check: \w+ Bank \d+: [bf][0-9a-f]{{15}}"),
    Rule("mce", _WARN, Remedy.NONE, "corrected host errors", rf"{_MCE}Machine check events logged|EDAC MC\d+: \d+ CE (?!invoked oom-killer)\w.* on .*\bpage:0x"),
    # Firmware numbers what it reports as it happens. A record without a number is from the boot before.
    Rule("firmware", _FAIL, Remedy.REBOOT, "the firmware reported a fatal hardware error", rf"\{{\d+\}}{_FIRMWARE}fatal|Kernel panic - not syncing: Fatal hardware error"),
    Rule("firmware", _WARN, Remedy.RETEST, "a fatal hardware error ended the last boot", rf"{_FIRMWARE}fatal|\[Hardware Error\]: +Error \d+, type: fatal"),
    Rule("firmware", _WARN, Remedy.NONE, "the firmware reported an uncorrected hardware error", rf"(?:\{{\d+\}})?{_FIRMWARE}recoverable"),
    Rule("drive", _FAIL, Remedy.REPLACE, "the drive is dead", r"nvme (?P<part>nvme\d+): (?:Disabling device after reset|Removing after probe) failure"),
    # The drive often comes back after its controller is reset.
    Rule("drive", _WARN, Remedy.NONE, "the drive stopped answering", r"nvme (?P<part>nvme\d+): (?:controller is down|Device not ready; abort|I/O .{1,80} timeout, (?:reset|disable) controller)"),
    # A SAN's disks look local, and fail on all nodes at once.
    Rule("filesystem", _FAIL, Remedy.REBOOT, "its file system has stopped", rf"XFS {_LOCAL_DISK}: (?:Filesystem has been shut down|(?!User initiated).*Shutting down filesystem)", Basis.CIRCUMSTANTIAL),
    Rule("filesystem", _FAIL, Remedy.REBOOT, "its file system has stopped", rf"EXT4-fs {_LOCAL_DISK}: Remounting filesystem read-only", Basis.CIRCUMSTANTIAL),
    Rule("amdgpu", _FAIL, Remedy.REPLACE, "has reached its limit of bad pages", rf"{_AMD}(?:Saved bad pages \d+ reaches threshold|RAS records:\d+ exceed threshold)"),
    Rule("amdgpu", _FAIL, Remedy.REBOOT, "uncorrectable hardware error", rf"{_AMD_COUNT}uncorrectable hardware errors"),
    Rule("amdgpu", _FAIL, Remedy.REBOOT, "uncorrectable hardware error", rf"{_AMD}(?:uncorrectable hardware error\(|poison is consumed|GPU reset for \w+ RAS poison)"),
    Rule("amdgpu", _FAIL, Remedy.REBOOT, "failed to reset", rf"{_AMD}(?:GPU reset\(\d+\) failed|GPU Recovery Failed)"),
    # Firmware that is missing from the image gives this on every node.
    Rule("amdgpu", _FAIL, Remedy.REBOOT, "failed to start", rf"{_AMD}Fatal error during GPU init", Basis.CIRCUMSTANTIAL),
    Rule("amdgpu", _WARN, Remedy.NONE, "has a deferred hardware error, in data that nothing has read yet", rf"{_AMD_COUNT}deferred hardware errors"),
    Rule("amdgpu", _WARN, Remedy.NONE, "is near its limit of bad pages, or was reset", rf"{_AMD}(?:RAS records:\d+ exceeds 90%|GPU reset begin)"),
    # A reset usually cures these, and a program can hang a ring.
    Rule("amdgpu", _WARN, Remedy.NONE, "stopped answering", rf"{_AMD}(?:SMU: I'm not done with|MES failed to respond|{_RING_HUNG})"),
    Rule("amdgpu", _WARN, Remedy.NONE, "an AMD GPU stopped answering", rf"\[drm:amdgpu_job_timedout \[amdgpu\]\] \*ERROR\* {_RING_HUNG}"),
)  # fmt: skip


@cache
def _compiled(with_networks: bool) -> list[tuple[re.Pattern[str], Rule]]:
    rules: tuple[Rule, ...] = RULES
    if with_networks:
        from slurm_gpuhealth.checks import network_lines  # most Prologs need not import it

        rules = (*network_lines.RULES, *RULES)
    return [(re.compile(rule.pattern, re.DOTALL), rule) for rule in rules]


def judge(message: str) -> Finding | None:
    if not any(keyword in message for keyword in KEYWORDS):
        return None
    message = message[:1000]
    for pattern, rule in _compiled(message.startswith(_NETWORK_KEYWORDS)):
        if found := pattern.match(message):
            gpu, part = found.groupdict().get("gpu"), found.groupdict().get("part")
            finding = Finding("kernel", rule.status, rule.summary, None, rule.remedy, rule.basis, rule.code, message)
            return finding._replace(gpu=Gpu(pci=pci_address(gpu)) if gpu else None, part=part or "")
    return None


def identity(message: str) -> Gpu | None:
    """Return the GPU's UUID and address from the line that the driver logs before its first XID.

    This identifies the GPU when NVML no longer can.
    """
    found = message.startswith("NVRM: GPU at PCI:") and re.match(
        rf"NVRM: GPU at PCI:({ADDRESS}): (GPU-[0-9a-f-]{{36}})", message
    )
    return Gpu(uuid=found[2], pci=pci_address(found[1])) if found else None
