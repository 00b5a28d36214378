import pytest

from slurm_gpuhealth.checks import host
from slurm_gpuhealth.config import origins, stored_definition
from slurm_gpuhealth.config.layers import parse_layer
from slurm_gpuhealth.config.load import ConfigFile, load, load_own
from slurm_gpuhealth.config.schema import SECTIONS
from slurm_gpuhealth.errors import ConfigError
from slurm_gpuhealth.model.findings import Status, unknown
from slurm_gpuhealth.model.nodes import Definition
from slurm_gpuhealth.policy import proof

GROUPS = """
expect = { gpus = 8, nvlinks = 18, ib_rate = 400 }
host.services = ["sshd"]
xid = { 63 = "failure" }
checks = [{ name = "fans", command = ["/bin/true"] }, { name = "bmc", command = ["/bin/true"] }]
[[nodes]]
partition = ["viz", "debug"]
expect = { gpus = 4, nvlinks = 0 }
xid = { 63 = "ok" }
checks = [{ name = "fans", command = ["/bin/false"] }]
[[nodes]]
match = "new[1-9]"
partition = "debug"
feature = "b200"
dry_run = true
"""


@pytest.fixture
def write(tmp_path):
    def write(text):
        (file := tmp_path / "gpuhc.toml").write_text(f'state_dir = "{tmp_path}"\n{text}')
        return str(file)

    return write


@pytest.mark.parametrize(
    ("node", "partitions", "features", "gpus", "dry_run"),
    [
        ("new1", ("gpu",), ("b200",), 8, False),
        ("new1", ("gpu", "debug"), ("ib",), 4, False),
        ("old1", ("debug",), ("b200",), 4, False),
        ("new1", ("debug",), ("ib", "b200"), 4, True),
    ],
)
def test_a_node_must_fit_all_that_a_block_gives(write, node, partitions, features, gpus, dry_run):
    file = write(GROUPS)
    stored_definition.write(load(file, node), Definition(partitions, features), "")
    config = load(file, node)
    assert (config.expect.gpus, config.dry_run, config.provisional) == (gpus, dry_run, False)


def test_a_node_without_a_copy_goes_by_no_setting_that_a_block_could_change(write):
    file = write(GROUPS)
    old, new = load(file, "old1"), load(file, "new1")
    assert (old.provisional, old.recovery.auto, old.dry_run, new.dry_run) == (True, False, False, True)
    assert (old.expect.gpus, old.expect.nvlinks, old.xid[63]) == (None, 0, Status.WARNING)
    assert (old.expect.ib_rate, old.host.services, [check.name for check in old.checks]) == (400, ("sshd",), ["bmc"])
    assert proof.beyond_the_gpus(unknown("config", ""), ()).status is Status.UNKNOWN  # so it passes no test


@pytest.mark.parametrize("text", ["", "[]", '{"node": "old1"}', '{"node": "old1", "partitions": 3}', None])
def test_a_damaged_copy_or_that_of_another_node_is_no_copy(write, tmp_path, text):
    file = write(GROUPS)
    stored_definition.write(load(file, "other"), Definition(("viz",)), "")
    if text is not None:
        (tmp_path / "definition.json").write_text(text)
    assert load(file, "old1").provisional


def test_a_mistake_stops_only_the_nodes_of_its_block(write):
    file = write('[[nodes]]\nmatch = "a"\ndry_run = true\nexpect = { gpu = 4, nvlinks = 2 }')
    assert not load_own(file, "b").dry_run
    with pytest.raises(ConfigError, match="did you mean gpus"):
        load_own(file, "a")
    rest = ConfigFile(file, strict=False).for_node("a")
    assert (rest.dry_run, rest.expect.nvlinks) == (True, 2)


@pytest.mark.parametrize("choice", ['match = "a["', 'partition = "a,b"', "feature = []", 'partitions = "a"'])
def test_a_block_whose_nodes_are_unclear_stops_every_node(write, choice):
    with pytest.raises(ConfigError, match=r"nodes\[1\]\.(match|partition|feature): "):
        load_own(write(f"[[nodes]]\n{choice}\ndry_run = true"), "b")


def test_a_partition_cannot_move_the_folder_that_holds_the_copy(write):
    with pytest.raises(ConfigError, match="state_dir: cannot be set by partition or feature"):
        load(write('[[nodes]]\npartition = "a"\nstate_dir = "/x"'), "b")


def test_every_setting_is_shown_as_it_could_be_written_and_no_secret_is(write):
    file = ConfigFile(write('speed.warn = "7%"\nwatch.interval = "100ms"\nnotify.slack = "https://host/s3cr3t"'))
    settings = {one.key: one for one in origins.settings_of(file, "a", [])}
    assert settings["speed.warn"][1:] == ("7%", "file") and "s3cr3t" not in str(settings)
    for section, keys in SECTIONS.items():
        for key in keys if section else ():
            if (value := settings[f"{section}.{key}"].value) not in (None, [], origins.HIDDEN):
                read = parse_layer({section: {key: value}}, "")[section][key]
                assert read == getattr(getattr(file.for_node("a"), section), key)


@pytest.mark.parametrize(("mib", "fails"), [(1_100_000, False), (995_000, False), (968_750, True)])
def test_a_lost_dimm_fails_and_a_kernel_that_keeps_a_little_more_does_not(mib, fails):
    assert bool(list(host.ram(mib << 20, "slurm", Definition(memory=1_000_000)))) is fails


@pytest.mark.parametrize("mistake", ['dry_run = "yes"', "dryrun = true", 'expect.gpus = "four"'])
def test_a_node_without_a_copy_drains_for_nothing_while_a_block_that_may_be_its_own_has_a_mistake(write, mistake):
    file = write(f'expect.gpus = 8\n[[nodes]]\nmatch = "new[1-9]"\npartition = "debug"\n{mistake}')
    assert (load_own(file, "new1").dry_run, load_own(file, "old1").dry_run) == (True, False)
