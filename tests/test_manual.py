"""The examples in the README and the manual run as they are written, and the links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import burnish
from burnish.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    words = (
        shlex.split(re.split(r"[;&|]\s|&$", line)[0], comments=True) for line in lines if line.startswith("burnish ")
    )
    return [each[1:] for each in words]


def follow(text, folder):
    """Does what a reader would, in order, but for installing. A block that starts with a file's name is that file."""
    source = str(Path(burnish.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": source, "CUDA_VISIBLE_DEVICES": ""}

    def python(*words):
        done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    printed = ""
    for language, block in FENCE.findall(text):
        if named := re.match(r"# (\w+\.py)\n", block):
            (folder / named[1]).write_text(block)
        elif language == "python":
            printed += python("-c", block)
        else:
            printed += "".join(python("-m", "burnish", *words) for words in commands(block))
    return printed


def test_the_readmes_first_screen(tmp_path):
    text = (ROOT / "README.md").read_text().partition("\n## ")[0]
    # Only a result with kernels can be exported, and who wins a race is no matter for a test.
    forced = text.replace("frozen=True)", "frozen=True, force=True)")
    assert forced != text
    follow(forced, tmp_path)
    assert "<svg" in (tmp_path / "bundle.html").read_text()
    assert "class Model(" in (tmp_path / "fast.py").read_text()


def test_getting_started(tmp_path):
    printed = follow((ROOT / "docs/getting-started.md").read_text(), tmp_path)
    assert "torch.compile" in printed
    assert (tmp_path / "model.bundle/manifest.json").exists() and list(tmp_path.glob("*.html"))


def test_the_example_of_a_new_operator_gives_it_a_right_kernel(tmp_path):
    (rule,) = (block for language, block in FENCE.findall((ROOT / "docs/extending.md").read_text()))
    use = """
import sys, torch
sys.path.append(sys.argv[1])
from burnish.compiler.lower import elementwise, operators
operators.RULES.update(elementwise.RULES)
from compiling import check
(kernel,) = check(torch.sinh, [torch.randn(37)], "cpp").kernels
assert kernel.source.count("expm1") == 2
"""
    subprocess.run([sys.executable, "-c", rule + use, ROOT / "tests"], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_is_one_that_burnish_accepts(page):
    for words in (words for _, block in FENCE.findall(page.read_text()) for words in commands(block)):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("burnish", words)  # it raises at a flag that is unknown, or an argument that is missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
