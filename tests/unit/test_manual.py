"""The manual against the code. The config keys and the metrics are checked beside their own tests."""

import re

import pytest

from slurm_gpuhealth.cli import man_page
from slurm_gpuhealth.config.load import load
from tests.manual import PAGES, ROOT, blocks, shows

OPTIONS = {
    name: {
        option
        for one in (command, *getattr(command, "commands", {}).values())
        for parameter in one.params
        for option in parameter.opts
        if option.startswith("--")
    }
    for name, command in man_page.commands().items()
}


def test_the_man_page_is_current():
    assert (ROOT / "etc/gpuhc.8").read_text() == man_page.page() + "\n", man_page.__doc__


@pytest.mark.parametrize("name", OPTIONS)
def test_the_reference_has_each_command_with_all_its_options(name):
    row = re.search(
        rf"^\| (`gpuhc \w+[^`]*`, )?`gpuhc {name}\b.*", (ROOT / "docs/reference/commands.md").read_text(), re.MULTILINE
    )
    assert row and OPTIONS[name] - {"--config", "--json"} <= set(re.findall(r"--[a-z-]+", row[0]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_commands_and_options_that_exist(page):
    for name, rest in re.findall(r"(?:`|\$ |^ *)gpuhc ([a-z]+)([^`#\n]*)", page.read_text(), re.MULTILINE):
        if name in OPTIONS or f"`gpuhc {name}" in page.read_text():
            assert set(re.findall(r"--[a-z-]+", rest)) <= OPTIONS[name] | {"--help"}, f"gpuhc {name}{rest}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\((docs/[\w/-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")], ids=lambda page: page.name)
def test_every_example_of_a_config_loads(page, tmp_path):
    for example in blocks(page, "toml"):
        (tmp_path / "gpuhc.toml").write_text(example)
        assert load(str(tmp_path / "gpuhc.toml"), "node01").node == "node01"


def test_the_manual_has_at_most_25000_words():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 25_000


def test_shown_output_may_differ_only_in_times_spacing_and_what_it_leaves_out():
    shown = "node01  held, for 2 h\n...\n03:11 done"
    assert shows(shown, "node01 held, for 1 s\n  why\n  next\n17:45:01 done\n")
    assert not shows(shown, "node01 idle, for 1 s\n17:45:01 done\n")
    assert not shows(shown, "node01 held, for 1 s\n17:45:01 done\nerror\n")
