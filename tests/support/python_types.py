"""The part of `python_world.py` that has no state of its own."""

import contextlib
import enum
import functools
import logging
from dataclasses import dataclass
from typing import NamedTuple


class Mode(enum.Enum):
    TRAIN = 1
    TEST = 2


class Pair(NamedTuple):
    first: object
    second: object


@dataclass
class Point:
    x: int
    y: int = 0


class Slotted:
    __slots__ = ("k", "spare")

    def __init__(self, k):
        self.k = k


class Vec:
    """A wrapper that records the graph of its operations, as in a small autodiff framework."""

    __array_ufunc__ = None

    def __init__(self, data, parents=()):
        self.data, self.parents, self.uses = data, parents, 0

    def _with(self, other):
        self.uses += 1
        return other.data if isinstance(other, Vec) else other

    def __add__(self, other):
        return Vec(self.data + self._with(other), (self,))

    def __rsub__(self, other):
        return Vec(self._with(other) - self.data, (self,))

    def __iadd__(self, other):
        self.data += self._with(other)
        return self

    def __neg__(self):
        return Vec(-self.data, (self,))

    def __lt__(self, other):
        self.uses += 1
        return self.data[0] < other.data[0] if isinstance(other, Vec) else NotImplemented

    def __eq__(self, other):
        self.uses += 1
        return bool(self.data[0] == other.data[0]) if isinstance(other, Vec) else NotImplemented

    def __bool__(self):
        return bool(self.data[1] > 0)

    def __float__(self):
        return float(self.data.sum())


class Scope:
    def __init__(self, log, swallows=False):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("enter")
        return len(self.log) % 3

    def __exit__(self, kind, error, traceback):
        self.log.append(kind.__name__ if kind else "exit")
        return self.swallows


@contextlib.contextmanager
def silenced(log):
    try:
        yield 1
    except LookupError:
        log.append("silenced")
    finally:
        log.append("left")


def scaled(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return 2 * function(*arguments, **keywords)

    return wrapper


def walk(items, log):
    for item in items:
        log.append(item)
        yield item + 1
    yield from (0, 1)


def guarded(items, log):
    try:
        for item in items:
            try:
                yield 2 // item
            except ZeroDivisionError:
                log.append("skipped")
    finally:
        log.append("closed")


class _Printing(logging.Handler):
    def emit(self, record):
        print(record.funcName, record.getMessage())


report = logging.Logger("report")
report.addHandler(_Printing())
