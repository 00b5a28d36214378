"""What `gpuhc history --dry-run --summary` prints."""

from __future__ import annotations

from slurm_gpuhealth.cli import common
from slurm_gpuhealth.fleet.dry_run import Summary, WouldDrain
from slurm_gpuhealth.fleet.history import clock
from slurm_gpuhealth.fleet.selection import fold
from slurm_gpuhealth.model.text import counted
from slurm_gpuhealth.policy.dry_run import Effect
from slurm_gpuhealth.policy.ownership import PREFIX


def as_json(summary: Summary) -> dict[str, object]:
    return {
        **summary._asdict(),
        "would_drain": [row._asdict() for row in summary.would_drain],
        "held_back": [row._asdict() for row in summary.held_back],
        "going_live": [{"node": name, **forecast._asdict()} for name, forecast in summary.going_live.items()],
        "totals": summary.totals,
    }


def _why(row: WouldDrain) -> str:
    others = len(row.reasons) - 1
    return row.reasons[0].removeprefix(PREFIX) + (f" (and {counted(others, 'other reason')})" if others else "")


def _show_drains(summary: Summary) -> None:
    period = f"Since {clock(summary.since)}" if summary.since else "In all that is recorded"
    if not summary.would_drain:
        print(f"{period}, no node would have drained.")
        return
    totals = summary.totals
    print(f"{period}, {counted(int(totals['nodes']), 'node')} would have drained:")
    common.print_table(
        ("NODE", "FIRST", "TIMES", "GPU-HOURS OUT", "JOBS HIT", "JOBS KEPT OFF", "WHY"),
        (
            (r.node, clock(r.first), r.times, f"{r.gpu_hours_out:,.1f}", len(r.jobs_hit), len(r.jobs_kept_off), _why(r))
            for r in summary.would_drain
        ),
    )
    print(f"Without repairs, that is {totals['gpu_hours_out']:,.1f} GPU-hours out of service.")
    print(f"{counted(int(totals['jobs_hit']), 'job')} held a GPU when it failed.")
    kept_off, used = counted(int(totals["jobs_kept_off"]), "job"), totals["job_gpu_hours"]
    print(f"{kept_off} started on a node that would have been out, and used {used:,.1f} GPU-hours there.")


def _show_held_back(summary: Summary) -> None:
    if not summary.held_back:
        print("The fleet limit would have held back no drain.")
        return
    print(f"The fleet limit would have kept {counted(len(summary.held_back), 'node')} in service with a fault:")
    rows = {row.node: (f"{row.hours:,.1f}", row.reason.removeprefix(PREFIX), row.why) for row in summary.held_back}
    common.print_by_node(("HOURS", "FAULT", "LIMIT"), rows)


def _show_going_live(summary: Summary) -> None:
    effects = [forecast.effect for forecast in summary.going_live.values()]
    unknown = (
        f"; for {counted(effects.count(Effect.UNKNOWN), 'node')} it is unknown" if Effect.UNKNOWN in effects else ""
    )
    print(f"If dry_run is turned off now, {counted(effects.count(Effect.DRAINS), 'node')} will drain{unknown}.")
    if effects:
        rows = {n: (f.effect, (f.reason or "").removeprefix(PREFIX), f.detail) for n, f in summary.going_live.items()}
        common.print_by_node(("EFFECT", "FAULT", "DETAIL"), rows)
    if Effect.HELD_BACK in effects and Effect.DRAINS in effects:
        print("Nodes drain in the order of their health checks until the fleet limit, so the list may differ.")


def show(summary: Summary) -> None:
    groups = {"In a dry run": summary.dry_run_nodes, "Live": summary.live_nodes}
    for title, names in {**groups, "Powered down, and so not asked": summary.powered_down}.items():
        if names:
            print(f"{title}: {fold(names)}")
    for section in (_show_drains, _show_held_back, _show_going_live):
        print()
        section(summary)
