"""The README's examples, and the links of the manual."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support.processes import SHARDKV, ServerProcess, wait_until

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)


def transcripts():
    """Each transcript, with the config file that the README last showed."""
    conf = ""
    for language, text in BLOCKS:
        if language == "conf":
            conf = text
        elif language == "console":
            yield conf, re.findall(r"^\$ (.*)\n(.*)", text, re.M)


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is not on PATH")
@pytest.mark.parametrize(("conf", "steps"), list(transcripts()), ids=["first", "tenants"])
def test_a_transcript_is_what_happens(tmp_path, conf, steps):
    (tmp_path / "tenants.conf").write_text(conf)
    server = ServerProcess([*SHARDKV, tmp_path / "tenants.conf"], tmp_path / "data").launch()
    try:
        wait_until(lambda: "Ready to accept" in server.log())
        for line, expected in steps:
            program, *arguments = shlex.split(line)
            output = subprocess.check_output([program, "-p", str(server.port), *arguments])
            assert output.decode().strip() == expected
    finally:
        server.kill()


def test_ci_runs_the_readmes_test_command():
    commands = [line.partition("#")[0].strip() for line in BLOCKS[0][1].splitlines()]
    assert commands[1] in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
