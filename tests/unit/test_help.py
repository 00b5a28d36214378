"""--help and the man page, which are both made of the texts in cli/help."""

import re
import shlex
import sys

import pytest

from slurm_gpuhealth.cli import help_text, main, man_page, operator


def leaves():
    for name, command in man_page.commands().items():
        inner = getattr(command, "commands", {"": command})
        yield from ((f"{name} {word}".strip(), one) for word, one in inner.items())


COMMANDS = dict(leaves())


@pytest.fixture
def help_of(monkeypatch, capsys):
    def printed(program, *words, columns=80):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(sys, "argv", ["gpuhc", *words, "--help"])
        assert program.main() == 0
        return capsys.readouterr().out

    return printed


def listed(text):
    """Return the commands under each heading of a list of commands."""
    sections = re.findall(r"^(For .*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {heading: tuple(re.findall(r"^  (\w+)", rows, re.MULTILINE)) for heading, rows in sections}


@pytest.mark.parametrize("columns", [40, 80])
def test_help_groups_the_commands_by_who_needs_them_and_cuts_no_summary(help_of, columns):
    text = help_of(main, columns=columns)
    assert listed(text) == main.GROUPS and "job" in listed(text)["For job owners"]
    for name in main.COMMANDS:
        assert name + help_text.read(name).summary.replace(" ", "") in "".join(text.split())


def test_operators_get_the_same_groups_with_only_their_commands(help_of):
    groups = listed(help_of(operator))
    assert sorted(name for names in groups.values() for name in names) == sorted(operator.ALLOWED)
    assert all(set(names) <= set(main.GROUPS[heading]) for heading, names in groups.items())
    assert "gpuhc-operator requalify node03" in help_of(operator, "requalify")


def test_subcommands_are_listed_with_whole_summaries(help_of):
    assert help_text.read("config from-nhc").summary in help_of(main, "config")


def test_completion_has_whole_summaries():
    for name, command in {**man_page.commands(), **COMMANDS}.items():
        assert command.get_short_help_str() == help_text.read(name).summary


def test_every_text_belongs_to_a_command():
    names = {name.replace(" ", "-") for name in (*COMMANDS, *main.COMMANDS, "man page")}
    assert {path.stem for path in help_text.FOLDER.iterdir()} == names


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_is_complete_and_short(help_of, name):
    text = help_of(main, *name.split())
    assert "\nExamples:\n" in text and "exit codes" in text.lower()
    assert len(text.splitlines()) <= 42 and len(help_text.read(name).summary) <= 64
    for parameter in COMMANDS[name].params:
        assert parameter.help and f"{operator.name_of(parameter)} " in text


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_parse(name):
    (examples,) = (block.rows for block in help_text.read(name).brief if block.heading == help_text.EXAMPLES)
    for line, _ in examples:
        for arguments in re.findall(rf"gpuhc {name}\b([^|>]*)", line):
            COMMANDS[name].make_context(name, shlex.split(arguments))
            if name in operator.ALLOWED:
                assert set(re.findall("--[a-z-]+", arguments)) <= set(operator.ALLOWED[name].split())


def test_the_man_page_has_the_groups_and_the_detail_that_help_leaves_out(help_of):
    page = man_page.page()
    assert re.findall(r"^\.SS (For .*)", page, re.MULTILINE) == list(main.GROUPS)
    assert "gpu_hours_saved" in page and "gpu_hours_saved" not in help_of(main, "status")
    assert page.endswith(r"/usr/share/doc/slurm\-gpuhealth.")
