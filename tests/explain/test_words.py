"""`gpuhc explain WORD`. A new check or code needs a row in slurm_gpuhealth/explain/words.tsv."""

import ast
import re
from pathlib import Path

import pytest

from slurm_gpuhealth.checks import nvml  # noqa: F401 - importing it registers the checks
from slurm_gpuhealth.checks.registry import GPU_CHECKS
from slurm_gpuhealth.explain.words import explain_word, words
from slurm_gpuhealth.model.incidents import Stage
from slurm_gpuhealth.policy import faults, proof
from slurm_gpuhealth.sources.load_tools import TOOLS
from tests.explain.forms import CONFIG

ROOT = Path(__file__).parents[2]
MAKES_A_FINDING = re.compile(r"Finding|Rule|_?(finding|failure|circumstantial|warning)")
# These are only ever ok, and so in no reason.
NEVER_A_REASON = {"skipped", "request", "isolation", "swap"}


def literals(node):
    """The strings that an argument can be."""
    if isinstance(node, ast.IfExp):
        return literals(node.body) + literals(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


def words_in_the_code():
    for path in (
        path for top in ("checks", "node", "policy") for path in (ROOT / "slurm_gpuhealth" / top).rglob("*.py")
    ):
        if path.stem in ("slurm_conf", "doctor") or {"install", "selftest"} & set(
            path.parts
        ):  # what doctor and selftest say
            continue
        text = path.read_text()
        yield from re.findall(r'^\w*CHECK = "(.*)"', text, re.MULTILINE)
        if re.search("Finding|registry", text):
            for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
                given = [keyword.value for keyword in call.keywords if keyword.arg in ("code", "check")]
                given += call.args if MAKES_A_FINDING.fullmatch(getattr(call.func, "id", "")) else []
                yield from (word for node in given for word in literals(node) if re.fullmatch(r"[a-z][\w-]+", word))


def words_in_the_manual():
    runbook = (ROOT / "docs/how-to/answer-a-page.md").read_text().partition("## How it begins")[2].partition("\n## ")[0]
    for cell in re.findall(r"^\| (`[^|]*)\|", runbook, re.MULTILINE):
        yield from re.findall(r"`([\w-]+)`", cell)


def test_every_word_that_can_begin_a_reason_is_explained():
    in_the_code, in_the_manual = set(words_in_the_code()), set(words_in_the_manual())
    assert {"ib", "ib_flap", "remap", "offbus", "hang", "pair", "adopted"} <= in_the_code & in_the_manual
    listed = {*GPU_CHECKS, *TOOLS, *proof.HOST_CHECKS, *map(str, Stage), faults.UNKILLABLE}
    unexplained = {word for word in in_the_code | in_the_manual | listed if not explain_word(word, CONFIG)}
    assert unexplained - NEVER_A_REASON == set(), "add each to slurm_gpuhealth/explain/words.tsv"


def test_every_word_has_a_meaning_and_advice():
    for word in words():
        result = explain_word(word, CONFIG)
        assert result.status != "ok" and result.findings[0].finding.summary and result.notes[0].endswith("."), word


@pytest.mark.parametrize(
    ("text", "status", "found", "note"),
    [
        ("IB", "failure", [("ib", None, "retest")], "cable"),
        ("dcgm80", "failure", [("dcgm80", None, "replace")], "gpuhc rma"),
        ("leftover4711", "warning", [("leftover4711", None, "none")], "kill_leftovers"),
        ("gpuhc: remap gpu3 ro", "failure", [("remap", None, "reset")], "gpuhc rma"),
        ("gpuhc: remap gpu3 row remapping failed; needs replacement", "failure", [("remap", 3, "replace")], "the part"),
        ("ib mlx5_2/1 is down (Polling); needs retest", "failure", [("ib", None, "retest")], "gpuhc requalify"),
        ("gpuhc: xid13 gpu0 an error; tried reset; needs reboot", "failure", [("xid13", 0, "reboot")], "reboot the"),
        ("gpuhc: held: a fan; needs gpuhc resume", "warning", [("held", None, "none")], "when you are ready"),
        (
            "gpuhc: held: twice; fault: ecc gpu1 uncorrectable; needs reset, then gpuhc requalify --force",
            "failure",
            [("held", None, "none"), ("ecc", 1, "reset")],
            "--force",
        ),
        (
            "gpuhc: warning: hot gpu1 85 C; ib_slow mlx5_0/1 runs at 100; and 2 more; since 2026-04-07T10:11:12Z",
            "warning",
            [("hot", None, "none"), ("ib_slow", None, "none")],
            "coolant",
        ),
        ("gpuhc: novel gpu1 of a later release; needs reset", "unknown", [("explain", None, "none")], "requalify"),
    ],
)
def test_a_word_or_a_whole_reason_is_explained(text, status, found, note):
    result = explain_word(text, CONFIG)
    assert (result.status, [(f.tag, f.gpu and f.gpu.number, f.remedy) for _, f in result.findings]) == (status, found)
    assert note in " ".join(result.notes)


@pytest.mark.parametrize("text", ["-", "ib.log", "ib stat.txt", "/dev/fd/63", ""])
def test_anything_else_is_the_name_of_a_file(text):
    assert explain_word(text, CONFIG) is None
