import json
import sys

import pytest

from slurm_gpuhealth.cli.main import main
from tests.explain.forms import XID79, log
from tests.load_outputs import steady_burn


@pytest.fixture
def gpuhc(monkeypatch, capsys, tmp_path):
    config = tmp_path / "gpuhc.toml"
    config.write_text('[xid]\n109 = "ok"\n[sxid]\n20001 = "failure"\n')
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gpuhc", "explain", *words, "--config", str(config)])
        return main(), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("word", "code", "exit_code"),
    [
        *((word, "xid79", 2) for word in ("79", "xid79", "Xid 79", "gpuhc: xid79 gpu3 fe")),
        *((word, "sxid20034", 2) for word in ("20034", "sxid20034", "SXid 20034")),
        ("13", "xid13", 0),
        ("999", "xid999", 1),
        ("109", "xid109", 0),
        ("20001", "sxid20001", 2),
    ],
)
def test_a_code_is_explained(gpuhc, word, code, exit_code):
    status, out, _ = gpuhc(word, "--json")
    assert (status, [finding["code"] for finding in json.loads(out)["findings"]]) == (exit_code, [code])


@pytest.mark.parametrize(
    ("code", "note"),
    [*((code, "rest of the log line") for code in ("74", "94", "144", "150", "154")), ("31", "application's")],
)
def test_a_code_that_needs_more_than_its_number_says_so(gpuhc, code, note):
    assert note in gpuhc(code)[1]


def test_json_is_one_object_whose_findings_have_a_host(gpuhc, tmp_path):
    (tmp_path / "13").write_text(log("syslog", XID79))
    status, out, _ = gpuhc("13", "--json")
    result = json.loads(out)
    assert (status, result["schema"], result["status"], result["kind"]) == (2, 1, "failure", "kernel-log")
    assert [(f["host"], f["pci"], f["remedy"]) for f in result["findings"]] == [("n1", "0000:3b:00.0", "reboot")]


def test_standard_input_is_read_and_no_control_character_is_printed(gpuhc, tmp_path, monkeypatch):
    (tmp_path / "log").write_text(log("kmsg", "NVRM: Xid (PCI:0000:3b:00): 31, pid=1, name=\x1b[2J\n, Ch 00000008"))
    with open(tmp_path / "log") as file:
        monkeypatch.setattr(sys, "stdin", file)
        status, out, _ = gpuhc("-")
    assert (status, out.count("\n"), "\x1b" in out) == (0, 3, False)


@pytest.mark.parametrize("path", ["missing.log", "."])
def test_what_cannot_be_read_is_one_line(gpuhc, path):
    status, out, err = gpuhc(path)
    assert (status, out, err.count("\n")) == (3, "", 1)
    assert err.startswith(f"gpuhc: cannot read {path}: ")


def test_the_speeds_of_a_load_tool_are_shown(gpuhc, tmp_path):
    (tmp_path / "burn").write_text(steady_burn((20_000, 19_900)))
    assert gpuhc("burn")[1].splitlines()[-1].split() == ["gpu_burn", "gpu1", "19.9", "TFLOP/s"]
    speed = json.loads(gpuhc("burn", "--json")[1])["speeds"][0]
    assert speed == {"host": None, "metric": "gpu_burn.flops", "gpu": 0, "value": 20, "unit": "TFLOP/s"}
