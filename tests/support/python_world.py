"""What the programs of `python_programs.py` can reach. Each run executes this file anew, and so has its own state."""

# ruff: noqa: F401
import contextlib
import copy
import functools
import itertools
import logging
import math
import operator
import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from types import ModuleType, SimpleNamespace

import numpy as np

from support.python_types import Mode, Pair, Point, Scope, Slotted, Vec, guarded, report, scaled, silenced, walk


class Base:
    made = 0
    rate = 2

    def __init__(self, count):
        self.count = count
        self.w = np.arange(3.0) + count

    def bump(self, by=1):
        self.count = (self.count + by) % 9
        return self.count

    def forward(self, x):
        return x * self.rate + self.w

    @classmethod
    def tally(cls):
        cls.made += 1
        return cls.made


class Node(Base):
    def __init__(self, count, items=None):
        super().__init__(count)
        self.items = [count, 1] if items is None else items
        self.child = self
        self._level = 0

    def forward(self, x):
        self.last = x
        return super().forward(x) % 7

    @property
    def level(self):
        return self._level + 1

    @level.setter
    def level(self, level):
        self._level = level % 5

    def __call__(self, x, *, gain=1):
        return self.forward(x) * gain

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __repr__(self):
        return f"Node({self.count})"


class Lazy:
    """It makes up the attributes that it lacks, and counts its stores."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return len(name) + ticks

    def __setattr__(self, name, value):
        vars(self)["stores"] = vars(self).get("stores", 0) + 1
        object.__setattr__(self, name, value)


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if self.left <= 0:
            raise StopIteration
        self.left -= 1
        return self.left


def make_counter(count=0):
    def advance(by=1):
        nonlocal count
        count = (count + by) % 13
        return count

    return advance, lambda: count


def tick():
    global ticks
    ticks = (ticks + 1) % 17
    return ticks


def remember(item, seen=[]):  # noqa: B006
    seen.append(item)
    return len(seen) % 4


def depth_of(node, left=3):
    return 0 if left == 0 or node.child is node else 1 + depth_of(node.child, left - 1)


def checked(number):
    if number % 4 == 3:
        raise ValueError(f"{number} is refused")
    return number


ticks, factor, flag, label, mode = 0, 0.5, True, "a", Mode.TRAIN
weights, bias, ids = np.array([1.0, -2.0, 3.0]), np.array([0.0, 1.0, 1.0]), np.array([2, 0, 1])
grid = np.arange(12.0).reshape(4, 3)
row = grid[1]
history, numbers, layers = [], [3, 1, 2], [np.ones(3), np.arange(3.0)]
config, params = {"a": 1, "b": 2}, {"w": weights, "u": np.full(3, 2.0)}
recent, seen, groups, ordered = deque([1, 2], maxlen=3), {1, 2}, defaultdict(list), OrderedDict(a=3, c=4)
model, other = Node(1), Node(2, numbers)
space, slotted, lazy, settings = SimpleNamespace(k=1, v=np.zeros(3)), Slotted(1), Lazy(), ModuleType("settings")
settings.depth = 2
advance, peek = make_counter()
stream, countdown, batches = itertools.count(), Countdown(20), itertools.cycle([np.ones(3), np.arange(3.0)])
rng, legacy, dice = np.random.default_rng(0), np.random.RandomState(np.random.PCG64(1)), random.Random(2)
moments, nested, marks = {model: 1, Mode.TRAIN: 2}, {"a": [[1], [2, 3]], "b": [numbers]}, {model}
counts, halves, watcher = np.array([1, 2, 3], np.int32), np.full(3, 0.5, np.float32), weakref.ref(other)
watched = other  # so that no collection decides when `watcher` dies
total, cell = np.float64(1), np.array(2.0)
hook = abs
