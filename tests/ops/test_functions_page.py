"""docs/functions.md says what the code does."""

import re

import numpy as np

from ops.functions_page import PAGE, entries, render


def exists(name):
    place = np
    for part in name.split("."):
        place = getattr(place, part, None)
    return place is not None


def test_the_page_is_current():
    """On this NumPy's functions: the page may come from a release with a few more."""
    page = PAGE.read_text()
    rows = [line for line in page.splitlines() if line.count("|") == 4]
    absent = {name for row in rows for name in re.findall(r"`([\w.]+)`", row) if not exists(name)}
    for name in absent:
        page = re.sub(rf"`{name}`, |, `{name}`", "", page)
    assert page == render(entries()), "in tests/, run: python -m ops.functions_page"
