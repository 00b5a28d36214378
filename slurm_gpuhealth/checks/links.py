"""Checks on a GPU's links: PCIe, NVLink and the fabric."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from slurm_gpuhealth.checks import fabric_mask
from slurm_gpuhealth.checks.gpu_kinds import is_behind_grace, is_on_a_baseboard, may_idle_at_x8
from slurm_gpuhealth.checks.registry import CheckContext, check, circumstantial, warning
from slurm_gpuhealth.model.findings import Finding, Remedy, Status
from slurm_gpuhealth.model.readings import GpuReading

_X8 = 8
_NARROWEST_USUAL_SLOT = 4
_MOST_GPUS_WITHOUT_A_SWITCH = 4
_GIGATRANSFERS = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}
_NVLINK_ERRORS_PER_MINUTE = 6000  # what DCGM tolerates
_COMPLETED = 3
JOINING = "has not joined the NVLink fabric"
ERRORS, RECOVERIES = "nvlink_errors", "nvlink_recoveries"
_LINKS_NAMED = 4


def pcie_width(gpu: GpuReading) -> int | None:
    return gpu.pcie.width if gpu.pcie else None


def width_key(gpu: GpuReading) -> str:
    """Return the key under which the GPU's PCIe width is learned.

    A T4 or L4 has a different key, because release 0.1 stored its maximum width under the usual one.
    """
    return f"{gpu.gpu.pci} {'pcie_widest' if may_idle_at_x8(gpu) else 'pcie_width'}"


def active_nvlinks(gpu: GpuReading) -> int | None:
    """Return how many NVLinks are up, or None if they cannot be read or MIG has turned them off."""
    return None if gpu.mig_enabled or not gpu.gpu.uuid or "nvlink" in gpu.errors else sum(gpu.nvlinks or ())


def _usual(gpu: GpuReading, learned: float, siblings: list[int | None]) -> float:
    """Return the value to expect: the learned one, or the siblings' most common one if that is higher.

    Siblings count only on a baseboard, where all GPUs are wired alike. Cards sit in different slots, bridged or not.
    """
    alike = list(filter(None, siblings)) if is_on_a_baseboard(gpu) else []
    return max(learned, max(alike, key=lambda value: (alike.count(value), value), default=0))


def _expected_width(gpu: GpuReading, lanes: int, context: CheckContext) -> float:
    configured, learned = context.expect.pcie_width, context.past.learned.get(width_key(gpu), 0)
    if configured is None or (configured and lanes == 1 and is_behind_grace(gpu)):
        return _usual(gpu, learned, list(map(pcie_width, context.siblings(gpu))))
    # For a T4 or L4, `gpuhc setup` of release 0.1 wrote 16 even if the slot was x8.
    return min(configured, max(learned, _X8)) if may_idle_at_x8(gpu) else configured


def width_under_load(gpu: GpuReading, lanes: int, context: CheckContext) -> Finding | None:
    """Judge the PCIe width that the GPU had while it was busy."""
    wanted, configured = _expected_width(gpu, lanes, context), context.expect.pcie_width or 0
    if lanes < wanted:
        return circumstantial(gpu, f"its PCIe link stayed at x{lanes} under load, not x{wanted:g}", Remedy.RESET)
    if lanes < configured and may_idle_at_x8(gpu):
        return warning(gpu, f"its PCIe link has never been above x{lanes}, and expect.pcie_width is {configured}")
    return None


def _may_have_trained_down(gpu: GpuReading, lanes: int, context: CheckContext) -> bool:
    """Whether a link below the GPU's maximum width is suspicious.

    This is a guess, because NVML does not give the slot's width, and x8 slots are common.
    """
    if context.expect.pcie_width is not None or is_behind_grace(gpu):
        return False
    if width_key(gpu) in context.past.learned:
        return lanes < _NARROWEST_USUAL_SLOT
    wider_sibling = any(lanes < (pcie_width(other) or 0) for other in context.siblings(gpu))
    return lanes < _X8 or (wider_sibling and not may_idle_at_x8(gpu))


@check("pcie_width", needs="pcie")
def width(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    # The generation is left out, since an idle GPU drops to the first.
    if not gpu.pcie:
        return
    now, maximum = gpu.pcie.width, gpu.pcie.max_width or 0
    wanted = _expected_width(gpu, now, context)
    if now < (min(wanted, _X8) if may_idle_at_x8(gpu) else wanted):
        yield circumstantial(gpu, f"link is x{now}, not x{wanted:g}", Remedy.RESET, "pcie")
    elif now < maximum and _may_have_trained_down(gpu, now, context):
        yield warning(gpu, f"link is x{now} of x{maximum}; if its slot is that narrow, set expect.pcie_width", "pcie")


@check("pcie_replays", needs="pcie_replays")
def replays(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    lanes, generation = (gpu.pcie.width, gpu.pcie.max_generation) if gpu.pcie else (16, 4)
    rate = context.past.per_minute(gpu.gpu.uuid, "pcie_replays", gpu.counters)
    if rate > 0.06 * _GIGATRANSFERS.get(generation or 4, 64) * lanes:  # DCGM's rule
        yield warning(gpu, f"{rate:.0f} PCIe replays a minute")


@check("nvlink", needs="gpu")
def nvlinks(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if (now := active_nvlinks(gpu)) is None:
        return
    others, configured = list(map(active_nvlinks, context.siblings(gpu))), context.expect.nvlinks
    learned = context.past.learned.get(f"{gpu.gpu.pci} nvlinks")
    wanted = _usual(gpu, learned or 0, others) if configured is None else configured
    if now < wanted and any(other.mig_enabled for other in context.gpus):
        # A direct link to a GPU with MIG on is down by design. A link to a switch should stay up.
        switched = gpu.fabric or (is_on_a_baseboard(gpu) and len(context.gpus) > _MOST_GPUS_WITHOUT_A_SWITCH)
        if switched:
            yield warning(gpu, f"{now} of {wanted:g} links are up, perhaps because another GPU has MIG on")
    elif now < wanted:
        yield circumstantial(gpu, f"{now} of {wanted:g} links are up", Remedy.RESET)
    elif configured is None and gpu.nvlinks and is_on_a_baseboard(gpu):
        if not now and 0 in others:
            # A virtual machine may be given such GPUs without their links.
            yield warning(gpu, "no link is up; if that is intended, set expect.nvlinks = 0")
        elif learned is None and gpu.fabric and 0 < now < len(gpu.nvlinks):
            yield warning(gpu, f"{now} of {len(gpu.nvlinks)} links are up; set expect.nvlinks if more should be")


def by_link(counters: Mapping[str, int], name: str) -> dict[int, int]:
    """Return each link's share of a counter. A link that has counted nothing is left out."""
    prefix = f"{name}."
    return {int(key.removeprefix(prefix)): count for key, count in counters.items() if key.startswith(prefix)}


def _on_which_links(gpu: GpuReading, name: str, context: CheckContext) -> str:
    """Name the links on which a counter has grown, the worst first."""
    key, past = f"{gpu.gpu.uuid} {name}", context.past.counters
    before = by_link(past, key)
    if sum(before.values()) != past.get(key):
        return ""  # release 0.1 stored only the sum
    grown = {link: count - before.get(link, 0) for link, count in by_link(gpu.counters or {}, name).items()}
    links = [str(link) for link in sorted(grown, key=lambda link: -grown[link]) if grown[link] > 0]
    more = f" and {len(links) - _LINKS_NAMED} more" if len(links) > _LINKS_NAMED else ""
    return f", on link{'s' if links[1:] else ''} {', '.join(links[:_LINKS_NAMED])}{more}" if links else ""


@check("nvlink_errors", needs=ERRORS)
def nvlink_errors(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    rate = context.past.per_minute(gpu.gpu.uuid, ERRORS, gpu.counters)
    if recoveries := context.past.growth(gpu.gpu.uuid, RECOVERIES, gpu.counters):
        yield warning(gpu, f"its NVLinks had to recover {recoveries} times{_on_which_links(gpu, RECOVERIES, context)}")
    elif rate > _NVLINK_ERRORS_PER_MINUTE:
        yield warning(gpu, f"{rate:.0f} NVLink errors a minute{_on_which_links(gpu, ERRORS, context)}")


@check("fabric", needs="fabric")
def fabric(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    if not gpu.fabric or (gpu.mig_enabled and gpu.fabric.state != _COMPLETED):
        return
    # MIG turns the links off, so the bits about the partition and its configuration do not apply.
    flagged = fabric_mask.judge(gpu.fabric.health_mask & (0xFF if gpu.mig_enabled else 0xFFFF))
    if gpu.fabric.state != _COMPLETED:
        yield circumstantial(gpu, JOINING, Remedy.RETEST)
    elif gpu.fabric.status and not (flagged and flagged.status is Status.FAILURE):
        yield circumstantial(gpu, f"failed to join the NVLink fabric (error {gpu.fabric.status})", Remedy.RESET)
    elif flagged:
        yield flagged._replace(gpu=gpu.gpu)


def has_joined(gpu: GpuReading) -> bool:
    """Whether the GPU's clique means anything. If it does not, the check `fabric` says why, or MIG is on."""
    if not gpu.fabric or gpu.fabric.state != _COMPLETED or gpu.fabric.status or gpu.mig_enabled:
        return False
    flagged = fabric_mask.judge(gpu.fabric.health_mask)
    return not flagged or flagged.status is not Status.FAILURE


def _cliques(gpus: Sequence[GpuReading]) -> list[str]:
    return [gpu.fabric.domain for gpu in gpus if gpu.fabric and has_joined(gpu)]


def clique_of(gpus: Sequence[GpuReading]) -> str:
    """Return the clique that most of a node's GPUs are in, or "" if their NVLinks stay within the node."""
    cliques = list(filter(None, _cliques(gpus)))
    return max(cliques, key=cliques.count, default="")


@check("clique", needs="fabric")
def clique(gpu: GpuReading, context: CheckContext) -> Iterator[Finding]:
    # For one such GPU, NCCL stops using NVLink between the nodes of the whole job, and gives no error.
    if not gpu.fabric or not any(other.fabric and other.fabric.domain != gpu.fabric.domain for other in context.gpus):
        return
    cliques, usual = _cliques(context.gpus), clique_of(context.gpus)
    if has_joined(gpu) and gpu.fabric.domain != usual:
        where = "in another NVLink clique than" if gpu.fabric.domain else "in no NVLink clique, unlike"
        summary = f"is {where} {cliques.count(usual)} of the node's {len(cliques)} GPUs"
        # A node that is split evenly may be meant to be.
        is_outvoted = 2 * cliques.count(usual) > len(cliques)
        yield circumstantial(gpu, summary, Remedy.RETEST) if is_outvoted else warning(gpu, summary)
