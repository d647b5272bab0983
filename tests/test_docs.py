"""The examples in the docs and in configs/ run as they are written.

Blocks marked `console` and `python` are run; those marked `sh` and `py` need other machines.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import KNNPIPE, ROOT
from knnpipe.cli.commands import cli

README = ROOT / "README.md"
PAGES = [
    README,
    *(ROOT / page for page in re.findall(r"^\| \[.*\]\((.*?)\)", README.read_text(), re.M)),
]


def shell(command):
    path = f"{Path(KNNPIPE).parent}:{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": path})


def test_examples_run_in_the_order_of_the_pages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join(page.read_text() for page in PAGES)
    blocks = re.findall(r"```(console|python)\n(.*?)```", text, re.DOTALL)
    assert len(blocks) >= 5
    for language, block in blocks:
        if language == "python":
            subprocess.run([sys.executable, "-W", "error", "-c", block], check=True)
        for command in re.findall(r"^\$ ((?:.*\\\n)*.*)", block, re.MULTILINE):
            shell(command)


def test_make_demo_and_the_example_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    shell(f"make -f {ROOT}/Makefile demo KNNPIPE=knnpipe")
    assert Path("build/demo/pred.zarr/labels").exists()
    for config in sorted(Path("configs").glob("*.toml")):
        shell(config.read_text().splitlines()[0].removeprefix("# "))


@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").exists(), reason="no data set")
def test_make_fashion_mnist(tmp_path):
    command = ["make", "-f", ROOT / "Makefile", "fashion-mnist", f"KNNPIPE={KNNPIPE}"]
    assert "Accuracy: 0.8554" in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) == set(ROOT.glob("docs/*.md"))


def test_every_flag_is_documented():
    reference = (ROOT / "docs/commands.md").read_text()
    flags = {flag.opts[0] for command in cli.commands.values() for flag in command.params}
    flags.remove("inputs")  # an argument
    assert {flag for flag in flags if not re.search(f"`{flag}[ `]", reference)} == set()
