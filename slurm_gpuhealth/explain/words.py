"""The meaning of a reason, or of a word that can begin one."""

from __future__ import annotations

import os
import re
from functools import cache

from slurm_gpuhealth.checks.catalog import table
from slurm_gpuhealth.checks.dcgm_errors import KINDS
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain.codes import explain_code
from slurm_gpuhealth.explain.verdict import Explanation, HostFinding
from slurm_gpuhealth.model.findings import Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.policy import reasons, warnings
from slurm_gpuhealth.policy.ownership import PREFIX

WORD, REASON = "word", "reason"
# By how a reason ends. The first that matches decides.
_NEXT_STEPS = {
    "then gpuhc requalify --force": "deal with the cause, then run `gpuhc requalify NODE --force`",
    "needs gpuhc resume": "run `gpuhc resume NODE` when you are ready",
    "needs gpuhc fabric": "fix its network, then run `gpuhc fabric` on this node and a healthy one",
    "needs replacement": "run `gpuhc rma NODE`, replace the part, then run `gpuhc requalify NODE`",
    "needs reboot": "run `gpuhc requalify NODE`; reboot the node first unless recovery.repairs allows a reboot",
    "needs reset": "run `gpuhc requalify NODE`",
    "needs retest": "run `gpuhc requalify NODE`",
}


@cache
def words() -> dict[str, tuple[str, ...]]:
    """The rows of words.tsv, by each word of their first column."""
    with open(os.path.join(os.path.dirname(__file__), "words.tsv"), encoding="utf-8") as file:
        rows = [line.rstrip("\n").split("\t") for line in file if not line.startswith("#")]
    return {word: tuple(rest) for names, *rest in rows for word in names.split()}


def _one_word(word: str, config: Config) -> Explanation | None:
    if code := explain_code(word, config):
        return code
    word = word.lower()
    numbered = re.fullmatch("(dcgm|leftover)([0-9]{1,9})", word)  # with DCGM's error id, or a pid
    if not (row := words().get(numbered[1] if numbered else word)):
        return None
    status, remedy, meaning, advice = row
    finding = Finding(word, Status(status), meaning, remedy=Remedy(remedy))
    if numbered and numbered[1] == "dcgm" and (error := table("dcgm").get(int(numbered[2]))):
        finding = finding._replace(status=KINDS[error[0]][0], remedy=Remedy(error[1]), summary=f"DCGM: {error[2]}")
    return Explanation(WORD, (HostFinding(None, finding),), (advice,))


def _meaning(word: str, config: Config) -> Explanation:
    not_known = unknown("explain", f'this release of gpuhc has no reason that begins with "{one_line(word, 40)}"')
    return _one_word(word, config) or Explanation(WORD, (HostFinding(None, not_known),))


def _reason(text: str, config: Config) -> Explanation:
    """Explain a whole reason, which has the prefix. It may be cut short, as by `sinfo -R`."""
    headlines = [part for part in warnings.parse(text)[0] if not re.fullmatch("and [0-9]+ more", part)]
    body = text.removeprefix(PREFIX)
    headlines = headlines or [body, *re.findall("; fault: (.*)", body)[:1]]
    meanings = [_meaning(re.split("[ :;]", headline, maxsplit=1)[0], config) for headline in headlines]
    findings = [finding for meaning in meanings for _, finding in meaning.findings]
    notes = [note for meaning in meanings for note in meaning.notes]
    if body.startswith("warning: "):
        findings = [f._replace(status=Status.WARNING, remedy=Remedy.NONE) for f in findings]
    elif step := next((step for end, step in _NEXT_STEPS.items() if end in body.rpartition("; ")[2]), None):
        notes.append(f"Next step: {step}.")
        # The reason knows the GPU, and what has been tried.
        if (fault := reasons.parse(text).fault) and findings[-1].tag == fault.tag:
            findings[-1] = findings[-1]._replace(gpu=fault.gpu, remedy=fault.remedy, evidence=fault.summary)
            if findings[-1].status is not Status.UNKNOWN:
                findings[-1] = findings[-1]._replace(status=Status.FAILURE)
    kind = meanings[0].kind if len(meanings) == 1 and meanings[0].kind != WORD else REASON
    return Explanation(kind, tuple(HostFinding(None, finding) for finding in findings), tuple(dict.fromkeys(notes)))


def explain_word(text: str, config: Config) -> Explanation | None:
    """Explain a code, a reason, or a word that can begin one. Return None for any other text."""
    text = one_line(text, reasons.MAX_LENGTH)
    if text.startswith(PREFIX):
        return _reason(text, config)
    if re.search(r"; needs |\A\S+ gpu[0-9]+ ", text):
        return _reason(PREFIX + text, config)
    return _one_word(text, config)
