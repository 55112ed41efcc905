"""The decoder and the plain interpreter, against Python itself, on pure-Python parts of the standard library."""

import _pydecimal
import argparse
import ast
import configparser
import copy
import csv
import difflib
import fractions
import inspect
import ipaddress
import pickle
import pprint
import re
import shlex
import statistics
import textwrap
import tomllib
from types import FunctionType, MethodType

import pytest

from opruntime.jit import operations
from opruntime.jit.bytecode import decoded
from opruntime.jit.interpreter import NULL, Frame, Generator, Interpreter


class Following(Interpreter):
    """Enters each Python function that it can."""

    entered = 0

    def apply(self, function, operands, keywords):
        if function is operations.call_spread:
            return self.apply(operands[0], tuple(operands[1]), dict(operands[2] or {}))
        if type(function) is MethodType:
            return self.apply(function.__func__, [function.__self__, *operands], keywords)
        is_followed = type(function) is FunctionType and function.__module__ != operations.__name__
        if is_followed and (frame := self.frame_for(function, operands, keywords)):
            self.entered += 1
            return Generator(self, frame) if frame.code.is_generator else frame
        return super().apply(function, operands, keywords)

    def frame_for(self, function, arguments, keywords):
        code = decoded(function.__code__)
        defaults = dict(enumerate(function.__defaults__ or (), -len(function.__defaults__ or ())))
        defaults |= function.__kwdefaults__ or {}
        if code.problem or (slots := code.bind(arguments, keywords, lambda key: defaults.get(key, NULL))) is None:
            return None
        slots[len(slots) - len(function.__closure__ or ()) :] = function.__closure__ or ()
        return Frame(code, function.__globals__, slots)


SOURCE = inspect.getsource(shlex)
DATA = {"a": [1, 2.5, (3, "four" * 30)], "b": {frozenset({1}): b"x" * 90, None: [[True] * 40]}}


def command_line():
    parser = argparse.ArgumentParser("tool", exit_on_error=False)
    parser.add_argument("-n", type=int, nargs="+", help="how many " * 20)
    parser.add_argument("--fast", action="store_true")
    try:
        parser.parse_args(["-n", "x"])
    except argparse.ArgumentError as error:
        return str(error), parser.parse_args(["--fa", "-n", "1", "2"]), parser.format_help()


def settings():
    parser = configparser.ConfigParser()
    parser.read_string("[a]\nx = 1\ny = %(x)s2\n  more\n[b]\nz: yes")
    return parser.get("a", "y"), parser.getboolean("b", "z"), parser.get("b", "w", fallback=3)


def pickled():
    return pickle._loads(pickle._dumps([DATA, fractions.Fraction(1, 3)]))


PROGRAMS = {
    "argparse": command_line,
    "ast": lambda: ast.unparse(ast.parse(inspect.getsource(textwrap.dedent))),
    "configparser": settings,
    "copy": lambda: copy.deepcopy(DATA),
    "csv": lambda: csv.Sniffer().has_header("name;age\nAda;36\nAlan;41\n"),
    "decimal": lambda: [_pydecimal.Decimal("2.5").ln().exp().__pow__(_pydecimal.Decimal("0.3")).__format__(",.9e")],
    "difflib": lambda: list(difflib.ndiff(SOURCE.splitlines()[:25], SOURCE.replace("the", "a").splitlines()[2:27])),
    "inspect": lambda: inspect.signature(textwrap.TextWrapper).bind(3, tabsize=2).arguments,
    "ipaddress": lambda: list(ipaddress.collapse_addresses(ipaddress.ip_network("::/120").subnets(3))),
    "pickle": pickled,
    "pprint": lambda: pprint.pformat(DATA, width=40, compact=True),
    "re": lambda: re._compiler._code(re._parser.parse(r"(?P<a>x+?|[^a-f\d]){2,3}(?<!y)(?(a)\b|z)"), 0),
    "shlex": lambda: [shlex.shlex(text, posix=True).get_token() for text in ("'b c' d", "# e\nf")],
    "statistics": lambda: (statistics.stdev([1.5, 2, 9]), statistics.quantiles(range(9)), statistics.fmean(iter([1]))),
    "textwrap": lambda: textwrap.fill(SOURCE[:900], 30, max_lines=20),
    "tomllib": lambda: tomllib.loads('[a.b]\nx = [1, 0x1f, {y = "\\u00e9"}]\n[[c]]\nt = 1979-05-27T07:32:00Z'),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_interpreted_call_gives_what_the_plain_one_does(name):
    interpreter = Following()
    assert interpreter.run(interpreter.frame_for(PROGRAMS[name], (), {})) == PROGRAMS[name]()
    assert interpreter.entered > 2
