"""The report's sections on who used the GPUs, and who left them idle."""

from __future__ import annotations

from slurm_gpuhealth.export.report.blocks import Block, Section, table
from slurm_gpuhealth.export.report.chargeback import IDLE_AFTER, IDLE_BELOW, SAMPLED_SHARE, Row
from slurm_gpuhealth.export.report.gather import Report
from slurm_gpuhealth.export.report.period import HOUR
from slurm_gpuhealth.model.text import one_line

_MAX_ROWS = 1000
_NO_JOB = "No GPU job is on record for this period."


def _name(name: str | None) -> str:
    return one_line(name, 100) if name else "(not recorded)"


def _cut(shown: int, count: int, csv: str) -> str:
    return f" These are the largest {shown:,} of {count:,}; gpuhc report --csv {csv} has all." if shown < count else ""


def _totals(key: str, rows: list[Row], note: str) -> Block:
    cells = [
        (
            _name(row[key]),
            row["jobs"],
            row["gpu_seconds"] / HOUR,
            row["idle_gpu_seconds"] / HOUR if row["sampled_gpu_seconds"] else None,
        )
        for row in rows[:_MAX_ROWS]
    ]
    return table(
        f"By {key}",
        {key.title(): "text", "Jobs": "number", "GPU-hours": "bar", "Idle GPU-hours": "number"},
        cells,
        note=note + _cut(len(cells), len(rows), f"{key}s"),
        empty=_NO_JOB,
    )


def _gaps(report: Report) -> Block:
    return table(
        "Missing records",
        {"Node": "node", "Its job records were": "text", "UTC": "time"},
        report.gaps,
        note="The totals lack jobs of these nodes. Run gpuhc report without --offline when the nodes answer.",
        empty="",
        wide=True,
    )


def gpu_use(report: Report) -> Section:
    used = report.chargeback
    total = f"{used.total['gpu_seconds'] / HOUR:,.1f} GPU-hours in the jobs that ended in this period."
    unmeasured = f" Job records without GPU time: {used.unmeasured_records:,}." if used.unmeasured_records else ""
    limits = "Running jobs are left out. So are jobs whose node lost its records before they were fetched."
    blocks = [_totals("user", used.users, total + unmeasured), _totals("account", used.accounts, limits)]
    return Section("GPU use", [*blocks, _gaps(report)] if report.gaps else blocks)


def idle_gpus(report: Report) -> Section:
    total, jobs = report.chargeback.total, report.chargeback.idle_jobs
    rule = f"Mean utilisation under {IDLE_BELOW}% in a job of {IDLE_AFTER // 60} minutes or more."
    if total["sampled_gpu_seconds"]:
        share = total["sampled_gpu_seconds"] / total["gpu_seconds"]
        note = (
            f"{rule} Only jobs with samples for {SAMPLED_SHARE:.0%} of their GPU time are judged, "
            f"and those had {share:.1%} of all GPU-hours."
        )
        empty = f"No job was nearly idle. {note}"
    else:
        note = ""
        empty = "No job's GPU utilisation was sampled. To find idle jobs, run gpuhc watch on the nodes."
    rows = [
        (
            *(str(job["id"]), _name(job["user"]), _name(job["account"]), job["ended"], job["nodes"]),
            *(job["seconds"] / HOUR, job["utilisation"], job["gpu_seconds"] / HOUR),
        )
        for job in jobs
    ]
    block = table(
        "Jobs that held GPUs nearly idle",
        {
            "Job": "code",
            "User": "text",
            "Account": "text",
            "Ended": "time",
            "Nodes": "number",
            "Ran for": "hours",
            "Utilisation, %": "number",
            "GPU-hours": "bar",
        },
        rows,
        note=note + _cut(len(jobs), total["idle_jobs"], "idle"),
        empty=empty if total["jobs"] else _NO_JOB,
        wide=True,
    )
    return Section("Idle GPUs", [block])
