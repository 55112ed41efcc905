"""What a job needs that is not in its state: the generators that its step leads to, and what has changed there."""

from typing import Any, NamedTuple

import numpy as np

from opruntime.backends import bounds, device_of
from opruntime.backends.base import Device
from opruntime.models import attributes_of
from opruntime.tracing.tensor import is_array
from opruntime.training import generators
from opruntime.training.leaves import has_nan, is_numeric, is_writable, on_host, real_array
from opruntime.training.reach import Place, Reach
from opruntime.training.tensor_files import Stored, can_hold, crc_of
from opruntime.trees import Path

_STATE = "<state>"
_CHANGED = object()


class Survey(NamedTuple):
    reach: Reach
    values: dict[Path, Any]  # the arrays and numbers that are the user's, and not the state's


class Outside:
    """A value is kept once it differs from what it was before the first step, so a data set or a setting is not."""

    def __init__(self, step: Any) -> None:
        self._step = step
        self._first: dict[Path, Any] | None = None
        self.began_with_nan: set[Path] = set()  # such as a log that is filled as the job goes

    def survey(self, state: Any, data: Any = None) -> Survey:
        """The values in `data` are left out, since the feed finds its own way back."""
        reach = Reach({_STATE: state, "<step>": self._step})
        left_out = [(_STATE,), *[path for path, place in reach.places.items() if place.value is data is not None]]
        own = [real_array(place.value) for path, place in reach.places.items() if path[0] == _STATE]
        extents = [bounds(array) for array in own if is_array(array)]

        def is_outside(array: Any) -> bool:
            low, high = bounds(array)
            return not any(start <= low and high <= end for start, end in extents)

        values = {}
        for path, place in reach.places.items():
            if place.is_users and is_numeric(place.value) and all(path[: len(x)] != x for x in left_out):
                value = real_array(place.value)
                if _may_change(value) and is_outside(value) if is_array(value) else place.put:
                    values[path] = value
        return Survey(reach, values)

    def start(self, state: Any) -> None:
        if self._first is None:
            values = self.survey(state).values
            self._first = {path: _fingerprint(value) for path, value in values.items()}
            self.began_with_nan = {path for path, value in values.items() if has_nan(value)}

    def changed(self, survey: Survey) -> dict[Path, Any]:
        """The items that a list has gained are a log, and do not count."""
        first, found = self._first, {}
        if first is None:
            return {}
        for path, value in survey.values.items():
            if path not in first and _is_in_list(path, survey.reach.places):
                continue
            if first.get(path, _CHANGED) is _CHANGED or first[path] != _fingerprint(value):
                first[path], found[path] = _CHANGED, value
        return found

    def restore(self, survey: Survey, values: dict[Path, Any], device: Device) -> list[Path]:
        """Returns the names that the step no longer leads to, and those that have changed and are not in `values`."""
        lost = [path for path in self.changed(survey) if path not in values]
        places, filled = survey.reach.places, set()
        for path, saved in values.items():
            own: Any = survey.values.get(path)
            is_whole = isinstance(saved, Stored) or is_array(saved)
            if is_whole and is_array(own) and (own.shape, own.dtype) == (saved.shape, saved.dtype):
                if id(own) not in filled:  # two names of one array may have parted since
                    filled.add(id(own))
                    if isinstance(saved, Stored):
                        saved.read_into(own)
                    else:
                        own[...] = device_of(own).upload(saved)
                    continue
                if crc_of(own) == crc_of(on_host(saved)):
                    continue
            home = device_of(own) if is_array(own) else device
            if not _put(places, path, home.upload(on_host(saved)) if is_whole else saved):
                lost.append(path)
        self._first = (self._first or {}) | dict.fromkeys(values, _CHANGED)
        return lost


def generators_in(survey: Survey) -> dict[Path, Any]:
    return generators.global_generators() | survey.reach.generators()


def restore_generators(survey: Survey, states: dict[Path, Any]) -> list[Path]:
    """One that the steps made is made again. Returns the names of those that have no place here."""
    found, lost = generators_in(survey), []
    generators.set_states(found, states)
    missing = {path: state for path, state in states.items() if generators.kind_of(found.get(path)) != state["kind"]}
    placed = [(state, found[path]) for path, state in states.items() if path not in missing]
    for path, state in missing.items():
        if path[0] == "<global>" or (path not in found and state["kind"].startswith("torch")):
            continue
        twin = next((own for other, own in placed if generators.are_equal(other, state)), None)
        own = twin or (None if path in found else generators.rebuilt(state))
        if own is not None and _put(survey.reach.places, path, own):
            placed.append((state, own))
        elif twin is None:
            lost.append(path)
    return lost


def unreadable_generators(survey: Survey) -> list[Path]:
    """CuPy keeps their states to itself."""
    kinds = {path: type(place.value) for path, place in survey.reach.places.items()}
    names = ("Generator", "RandomState")
    return [path for path, kind in kinds.items() if kind.__name__ in names and kind.__module__.startswith("cupy")]


def _may_change(array: Any) -> bool:
    """A mapped file keeps its own changes."""
    return is_writable(array) and can_hold(array.dtype) and not isinstance(array, np.memmap | np.ma.MaskedArray)


def _fingerprint(value: Any) -> Any:
    return (value.shape, crc_of(value)) if is_array(value) else repr(value)


def _is_in_list(path: Path, places: dict[Path, Place]) -> bool:
    holders = [places[path[:length]].value for length in range(1, len(path)) if path[:length] in places]
    return any(hasattr(type(holder), "append") for holder in holders)


def _put(places: dict[Path, Place], path: Path, value: Any) -> bool:
    """Rebind the name, or add it to the dict or object that should have it. False if there is none."""
    if path in places:
        put = places[path].put
        if put is not None:
            put(value)
        return put is not None
    holder = places[path[:-1]].value if path[:-1] in places else None
    if isinstance(holder, dict):
        holder[path[-1]] = value
    elif attributes_of(holder) and not isinstance(holder, type):
        object.__setattr__(holder, path[-1], value)
    else:
        return False
    return True
