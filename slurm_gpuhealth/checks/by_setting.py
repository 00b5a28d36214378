"""Mark failures that only a setting causes. A wrong setting is on every node, so they are circumstantial."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from slurm_gpuhealth.config.settings import Expect
from slurm_gpuhealth.model.findings import Basis, Finding, Status, having


def caused_by(setting: str, finding: Finding) -> Finding:
    if finding.status is not Status.FAILURE:
        return finding
    return finding._replace(basis=Basis.CIRCUMSTANTIAL, setting=setting)


def judged(judge: Callable[[Expect], Iterable[Finding]], expect: Expect) -> list[Finding]:
    """Judge a reading against `expect`, and mark each failure that would go away if one of its keys were unset."""
    findings = list(judge(expect))
    if not having(Status.FAILURE, findings):
        return findings
    for name, unset in Expect()._asdict().items():
        if getattr(expect, name) != unset:
            without = expect._replace(**{name: unset})
            remaining = {f.check for f in having(Status.FAILURE, judge(without))}
            findings = [f if f.setting or f.check in remaining else caused_by(f"expect.{name}", f) for f in findings]
    return findings
