"""The meaning of one XID or SXID."""

from __future__ import annotations

import re
from collections.abc import Iterator

from slurm_gpuhealth.checks import xid
from slurm_gpuhealth.checks.catalog import table
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain.verdict import Explanation, HostFinding
from slurm_gpuhealth.model.findings import Finding

_CODE = re.compile(r"(s?xid)?[ :=_-]{0,3}([0-9]{1,6})", re.IGNORECASE)
_REASON = re.compile(r"gpuhc: (s?xid)([0-9]{1,6}) .*")
_FIRST_SXID = 10000
_BY_PAYLOAD = {
    45: "it takes the verdict of a fatal Xid that the line names as its cause",
    74: "it is only a warning when all the error bits that are set are harmless ones",
    94: "it is a failure that needs a reset when the line says RST: Yes or D-RST: Yes",
    **dict.fromkeys(range(144, 151), "it is a failure that needs a reset when the line says Fatal"),
    154: "the action after 'to' decides: 0x0 is ok, 0x5 a warning, and the others call for a reset or a reboot",
}


def _notes(catalog: str, code: int) -> Iterator[str]:
    if catalog == "xid" and code in _BY_PAYLOAD:
        yield f"The verdict depends on the rest of the log line: {_BY_PAYLOAD[code]}."
    if catalog == "xid" and xid.is_application(code):
        yield "It is an application's fault. Suspect the GPU only if different jobs and users keep hitting it there."
    if catalog == "sxid" and table("sxid").get(code, ("",))[0] != "always-fatal":
        yield "The verdict depends on the line: Fatal or Severity 1 is a failure, and Non-fatal at most a warning."


def explain_code(text: str, config: Config) -> Explanation | None:
    """Explain a code, such as 79, xid79, "Xid 79" or sxid20034, or a reason that starts with one. Else return None."""
    found = _CODE.fullmatch(text.strip()) or _REASON.fullmatch(text.strip())
    if not found:
        return None
    code = int(found[2])
    catalog = (found[1] or ("sxid" if code >= _FIRST_SXID else "xid")).lower()
    listed = xid.catalog_verdict(code, catalog)
    overrides = config.sxid if catalog == "sxid" else config.xid
    status, remedy, summary = xid.overridden(code, listed, overrides)
    notes = tuple(_notes(catalog, code))
    if code in overrides:
        notes += (f"The config's [{catalog}] table sets it to {status}; the catalog says {listed.status}.",)
    finding = Finding(catalog, status, summary, remedy=remedy, code=f"{catalog}{code}")
    return Explanation(catalog, (HostFinding(None, finding),), notes)
