"""The examples of a whole job, run briefly."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opruntime as rt
from opruntime import trees
from support.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "Un café, s'il vous plaît.\nMerci!\n" * 20


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example in a temporary folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLES / name))["main"]()
        return capsys.readouterr().out

    return run


def test_the_convnet_learns_the_digits(run):
    pytest.importorskip("sklearn")
    assert float(re.search(r"accuracy: (.*)%", run("train_convnet.py", "--epochs 3"))[1]) > 95


def test_the_transformer_resumes_bit_for_bit_however_the_text_is_saved(run):
    Path("plain.txt").write_text(TEXT, "utf-8")
    Path("windows.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    Path("wide.txt").write_text(TEXT, "utf-16")
    whole = run("train_characters.py", "plain.txt --steps 8 --save-every 4 --sample 9 --checkpoint whole")
    run("train_characters.py", "windows.txt --steps 4 --sample 0")
    resumed = run("train_characters.py", "wide.txt --encoding utf-16 --steps 8 --sample 9")
    assert resumed.split("\n", 1) == ["resumed from characters.safetensors at step 4", whole.split("\n", 1)[1]]
    np.testing.assert_equal(*[trees.leaves(rt.load(name)) for name in ("whole", "characters.safetensors")])
    first, last = map(float, re.findall(r"loss (.*)", whole))
    assert last < first
    Path("other.txt").write_text(TEXT.replace("!", "?"), "utf-8")
    with pytest.raises(SystemExit, match=r"(?s)alphabet.*--checkpoint"):
        run("train_characters.py", "other.txt")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT.encode("cp1252"), "not utf-8 text.*--encoding"),
        ("abc".encode("utf-16-le") * 99, "NUL characters"),
        (b"", "has 0 characters"),
        (None, "No such file"),
    ],
    ids=["cp1252", "utf-16", "empty", "missing"],
)
def test_the_transformer_says_why_it_cannot_use_a_file(run, contents, message):
    if contents is not None:
        Path("book.txt").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        run("train_characters.py", "book.txt")


def test_the_transformer_saves_on_sigterm(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    command = [sys.executable, "-u", EXAMPLES / "train_characters.py", "book.txt", "--save-every=20"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("step 20")
        (tmp_path / "characters.safetensors").unlink()
        process.terminate()
        stopped = int(re.search(r"stopped at step (\d+)", process.communicate(timeout=60)[1])[1])
    assert rt.load(tmp_path / "characters.safetensors")["step_count"] == stopped


def test_the_transformer_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(TEXT, "utf-8")
    output = run_ranks(EXAMPLES / "train_characters.py", "book.txt", "--steps=3", "--sample=0")
    assert output.count("step 3: loss") == 1
    assert rt.load("characters.safetensors")["step_count"] == 3
