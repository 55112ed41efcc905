"""Measure the speed and memory targets beyond the race. Each file in suites/ has `measure()`, which yields figures."""

import argparse
import importlib
import json
import sys
from pathlib import Path

from harness import Figure, in_child, save_results

SUITES = sorted(path.stem for path in Path(__file__).with_name("suites").glob("[a-z]*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"of {', '.join(SUITES)}")
    parser.add_argument("--json", type=Path, help="where to save the results")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    if options.child:
        print(json.dumps(list(importlib.import_module(f"suites.{options.suites[0]}").measure())))
        return
    results: dict[str, list[Figure]] = {}
    for suite in options.suites:
        results[suite] = [Figure(*row) for row in in_child(__file__, suite, "--child")]
        for figure in results[suite]:
            bounds = (("at least", figure.at_least), ("at most", figure.at_most))
            target = " ".join(f"{words} {bound:g}" for words, bound in bounds if bound is not None)
            verdict = "" if figure.is_met() else "  SHORT"
            print(f"{suite:10} {figure.name:62} {figure.value:10.2f} {figure.unit:5} {target}{verdict}", flush=True)
    if options.json:
        save_results(options.json, "cpu", {suite: [f._asdict() for f in found] for suite, found in results.items()})
    sys.exit(not all(figure.is_met() for found in results.values() for figure in found))


if __name__ == "__main__":
    main()
