"""Read the manual, and follow a procedure in it as an administrator would."""

import os
import re
import textwrap
import tty
from contextlib import suppress
from pathlib import Path

import tomli

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TIMES = re.compile(r"(\d{4}-\d\d-\d\d )?\d\d:\d\d(:\d\d)?|(?<=for )\d+ (s|min|h|days?)\b")


def blocks(page, language):
    fenced = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(block) for block in fenced]


def shows(shown, printed):
    """Whether the manual shows this output. Times and spacing may differ, and `...` stands for any text."""
    shown, printed = (" ".join(TIMES.sub("TIME", text).split()) for text in (shown, printed))
    return re.fullmatch(".*".join(re.escape(part.strip()) for part in shown.split("...")), printed)


class Procedure:
    """The commands and the settings of one page, to be taken in their order."""

    def __init__(self, cluster, page, stand_ins):
        """`stand_ins` maps a text of the page, such as a path, to what it is in this cluster."""
        self.cluster, self.stand_ins = cluster, {"/shared": str(cluster.dir / "work"), **stand_ins}
        self.settings = blocks(ROOT / "docs" / page, "toml")
        self.commands = [
            command
            for block in blocks(ROOT / "docs" / page, "console")
            for command in re.findall(r"^(\w*)\$ ((?:.*\\\n)*.*)\n((?:(?!\w*\$ ).*\n)*)", block, re.MULTILINE)
        ]

    def _here(self, text):
        for original, stand_in in self.stand_ins.items():
            text = text.replace(original, stand_in)
        return text

    def configure(self):
        self.cluster.configure(**tomli.loads(self._here(self.settings.pop(0))))

    def run(self, start, exit_code=0, adding=""):
        """Run the next command, which begins with `start` or `gpuhc start`, and compare its output with the page's."""
        node, command, shown = self.commands.pop(0)
        assert command.removeprefix("gpuhc ").startswith(start)
        command, shown = self._here(command), self._here(shown)
        env = {**self.cluster.env, "NO_COLOR": "1", "COLUMNS": "200", **({"SLURMD_NODENAME": node} if node else {})}
        code, printed = self._on_a_terminal(f"{command} {adding}", env)
        assert shows(shown, printed), f"{command}\nThe page shows:\n{shown}\nIt printed:\n{printed}"
        assert code == exit_code, printed

    def _on_a_terminal(self, command, env):
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        running = self.cluster.start("sh", "-c", command, env=env, stdout=theirs, stderr=theirs)
        os.close(theirs)
        printed = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal's output with EIO
            while chunk := terminal.read(4096):
                printed += chunk
        return running.wait(), re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", printed.decode())
