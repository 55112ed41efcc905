"""The manual's Python blocks run, page by page, and its links lead somewhere. Blocks marked `py` are not run."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import opruntime as rt

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "perf" / "README.md", *MANUAL]


def script_of(page):
    """The page's code, each line where it stands on the page."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page.read_text(encoding="utf-8"))
    return "".join(part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page).strip()], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    code = script_of(page)
    for extra in ("onnx", "onnxruntime", "torch"):
        if re.search(rf"\b{extra}\b", code) and not getattr(find_spec(extra), "origin", None):  # tests/onnx has none
            pytest.skip(f"needs {extra}")
    script = tmp_path / "page.py"
    script.write_text(code, encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


@pytest.mark.parametrize("page", sorted((ROOT / "docs" / "contributing").glob("*.md")), ids=lambda page: page.name)
def test_the_source_files_that_it_names_exist(page):
    sources = [path.as_posix() for top in ("runtime", "pyx", "tests", "perf") for path in (ROOT / top).rglob("*.*")]
    names = re.findall(r"`([\w/]+\.(?:py|pyx|cpp|h|cuh|sh))`", page.read_text(encoding="utf-8"))
    assert [name for name in names if not any(source.endswith(f"/{name}") for source in sources)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in dir(rt) if not re.search(rf"`rt\.{name}\b", page)] == []
