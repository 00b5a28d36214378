import os
import re
from pathlib import Path

import pytest

from slurm_gpuhealth.config.load import find, load, node_name
from slurm_gpuhealth.config.schema import SECTIONS
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.errors import ConfigError
from slurm_gpuhealth.model.findings import Remedy, Status

ROOT = Path(__file__).parents[2]
MIXED = """
state_dir = "/scratch/{node}/gpuhc"  # café
boot_grace = "90s"
[expect]
gpus = 8
nvlinks = 18
[xid]
109 = "failure"
[[nodes]]
match = "l4-[01-20]"
expect = { gpus = 4 }
xid = { 63 = "warning" }
[[nodes]]
match = "l4-07"
dry_run = true
recovery.repairs = ["reset", "reboot"]
"""


@pytest.fixture
def read(tmp_path):
    def read(content, node="node01"):
        file = tmp_path / "gpuhc.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(str(file), node)

    return read


def test_no_file_gives_the_defaults():
    config = load(None, "node01")
    assert (config.state_dir, config.dry_run, config.prolog.deadline) == ("/var/lib/gpuhc", False, 15)
    assert config.log.file == "/var/lib/gpuhc/gpuhc.log"


def test_overrides_apply_in_order_and_keep_the_other_keys(read):
    plain, small, special = (read(MIXED, node) for node in ("l4-21", "l4-01", "l4-07"))
    assert (plain.expect.gpus, plain.boot_grace, plain.state_dir) == (8, 90, "/scratch/l4-21/gpuhc")
    assert (small.expect.gpus, small.expect.nvlinks, small.dry_run) == (4, 18, False)
    assert small.xid == {109: Status.FAILURE, 63: Status.WARNING}
    assert (special.expect.gpus, special.dry_run) == (4, True)
    assert special.recovery.repairs == (Remedy.RESET, Remedy.REBOOT)


@pytest.mark.parametrize(
    "saved",
    [
        MIXED.replace("\n", "\r\n").encode(),
        MIXED.replace("\n", "\r").encode(),
        MIXED.encode("utf-8-sig"),
        MIXED.replace("\n", "\r\n").encode("utf-16"),
        MIXED.encode("cp1252"),
        MIXED.replace("\n", "  \n\t").encode(),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "windows-1252", "indented"],
)
def test_a_file_as_people_save_it_reads_the_same(read, saved):
    assert read(saved, "l4-07") == read(MIXED, "l4-07")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dry_rnu = true", "dry_rnu: unknown key; did you mean dry_run?"),
        ("[prolgo]\ndeadline = '5s'", "prolgo: unknown key; did you mean prolog?"),
        ("[prolog]\ndead-line = '5s'", "prolog.dead-line: unknown key; did you mean deadline?"),
        ("[expect]\ndry_run = true", "expect.dry_run: unknown key; move it to the top"),
        ("gpus = 8", "gpus: unknown key; it belongs under [expect]"),
        ('dry_run = "true"', 'dry_run: "true" is not true or false; write true or false, without quotes'),
        ("dry_run = True", "write true"),
        ("boot_grace = 300", 'boot_grace: 300 is not a duration; give it a unit, such as "300s"'),
        ("boot_grace = 5m", 'text needs quotes: "5m"'),
        ("boot_grace = \u201c5m\u201d", "retype its curly quotes"),
        ('[expect]\ngpus = "8"', 'expect.gpus: "8" is not a number; write 8, without quotes'),
        ("[expect]\ngpus = true", "expect.gpus: true is not allowed"),
        ("[prolog]\ndiag_level = 3", "from 0 to 2, since higher levels run only on a drained node"),
        ('[healthcheck]\ndeadline = "2m"', "Slurm kills a health check at 60 s"),
        ('[recovery]\nrepairs = "reset"', 'recovery.repairs: "reset" is not a list; write ["reset"]'),
        ('[recovery]\nrepairs = ["rebot"]', 'did you mean "reboot"?'),
        ('[xid]\n109 = "warn"', 'xid.109: "warn" is not one of ok, ignore, warning, failure; did you mean "warning"?'),
        ('[xid]\nxid79 = "ok"', "xid.xid79: not an XID number"),
        ('state_dir = "state"', 'state_dir: "state" is not an absolute path'),
        ('state_dir = "/x/{host}"', "the only one is {node}"),
        ('[fleet]\nmax_drains = "150%"', "fleet.max_drains"),
        ("expect = 8", "expect: must be a table"),
        ('[nodes]\nmatch = "a"', "write [[nodes]], with double brackets"),
        ("[[nodes]]\ndry_run = true", "nodes[1].match: must name the nodes"),
        ('[[nodes]]\nmatch = "n[9-1]"', "nodes[1].match: the range 9-1 runs backwards"),
        ('[[nodes]]\nmatch = "other"\nexpect = { gpu = 4 }', "nodes[1].expect.gpu: unknown key; did you mean gpus?"),
        ("dry_run = true\ndry_run = false", "it is set twice"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_gets_one_line_with_the_file_the_key_and_the_fix(read, tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        read(text)
    assert str(raised.value).startswith(f"{tmp_path}/gpuhc.toml: ")
    assert message in str(raised.value) and "\n" not in str(raised.value)


def test_ports_are_named_as_in_sysfs_or_as_for_nccl(read):
    assert read('expect.ports = ["mlx5_0", "mlx5_1/2", "cxi0:1"]').expect.ports == ("mlx5_0/1", "mlx5_1/2", "cxi0/1")
    for wrong in ('"mlx5_0,mlx5_1"', '["mlx5_*"]', '["../net"]', '["mlx5_0/0"]', "[3]"):
        with pytest.raises(ConfigError, match="is not a network port"):
            read(f"expect.ports = {wrong}")


def test_root_refuses_a_file_that_others_can_write(tmp_path):
    file = tmp_path / "gpuhc.toml"
    file.touch()
    file.chmod(0o646)
    with pytest.raises(ConfigError, match="others can write it"):
        load(str(file))
    file.chmod(0o644)
    os.chown(file, 65534, 0)
    with pytest.raises(ConfigError, match="belongs to user 65534"):
        load(str(file))


def test_a_file_that_was_asked_for_must_be_there(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load(str(tmp_path / "absent.toml"))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="not a regular file"):
        load(str(tmp_path / "pipe"))


def test_the_option_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("GPUHC_CONFIG", "/from/env.toml")
    monkeypatch.setenv("SLURMD_NODENAME", "gpu7")
    assert (find("/from/option.toml"), find(), node_name()) == ("/from/option.toml", "/from/env.toml", "gpu7")


def test_the_schema_and_the_settings_have_the_same_keys():
    for section, keys in SECTIONS.items():
        fields = getattr(Config("n"), section)._fields if section else Config._fields
        assert set(keys) == set(fields) if section else set(keys) <= set(fields)


def test_the_example_loads_and_the_manual_names_every_key(read):
    example = (ROOT / "etc/gpuhc.toml").read_text()
    assert read(example, "l4-03").expect.gpus == 4
    manual = set(re.findall(r"`([a-z_.]+)`", (ROOT / "docs/reference/configuration.md").read_text()))
    assert {f"{section}.{key}".lstrip(".") for section, keys in SECTIONS.items() for key in keys} <= manual


@pytest.mark.parametrize(
    "text",
    [
        'notify.webhook = "htps://host/s3cr3t"',
        "notify.webhook = https://host/s3cr3t",
        'notify.command = "curl https://host/s3cr3t"',
        'otel.env = "OTEL_EXPORTER_OTLP_HEADERS=key=s3cr3t"',
        "otel.env = [OTEL_EXPORTER_OTLP_HEADERS=key=s3cr3t]",
    ],
)
def test_an_error_quotes_no_secret(tmp_path, text):
    (tmp_path / "gpuhc.toml").write_text(text)
    with pytest.raises(ConfigError, match=r"notify|otel") as error:
        load(str(tmp_path / "gpuhc.toml"), "node01")
    assert "s3cr3t" not in str(error.value).replace(str(tmp_path), "")
