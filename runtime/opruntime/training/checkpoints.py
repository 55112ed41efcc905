"""Writes a job to a file, and brings it back."""

import os
import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

from opruntime import trees
from opruntime.training import files
from opruntime.training.leaves import differences, has_nan, is_untyped
from opruntime.training.migration import with_new_fields
from opruntime.training.objects import data_of, take_free_attributes
from opruntime.training.outside import restore_generators, unreadable_generators
from opruntime.training.signals import Signals
from opruntime.training.state import JobState
from opruntime.training.tensor_files import Stored
from opruntime.trees import Path


def save(job: JobState, path: files.FilePath, *, allow_nan: bool) -> None:
    """The arrays go straight to the file, so no step may run meanwhile."""
    with job.lock:
        survey = job.survey()
        outside = job.outside.changed(survey)
        if not allow_nan and os.path.exists(path):
            _refuse_nan(path, job.tree, {k: x for k, x in outside.items() if k not in job.outside.began_with_nan})
        files.save(path, job.contents() | {"outside": outside, "ranks": job.all_ranks(survey)})
    _warn("CuPy does not show the state of {}, so a resumed job draws other numbers", unreadable_generators(survey))


def _refuse_nan(path: files.FilePath, state: Any, outside: dict[Path, Any]) -> None:
    leaves = {("state", *keys): leaf for keys, leaf in trees.leaves_by_path(data_of(state)).items()} | outside
    for keys, leaf in leaves.items():
        if has_nan(leaf):
            problem = f"{trees.spell(keys[0], keys[1:])} holds NaN, so {path} was not replaced"
            raise ValueError(f"{problem}; save under another name, or pass allow_nan=True")


class _Common(NamedTuple):
    """What every rank needs from the file, besides the arrays of the state."""

    retyped: dict[Path, Any]  # Python numbers and free attributes, whose types the steps may have changed
    outside: dict[Path, Any] | None  # format 1 has none
    ranks: list[Any]


def restore(job: JobState, path: files.FilePath) -> None:
    """The file is read twice: all is checked before anything is overwritten, and neither needs a copy of the state."""
    with ExitStack() as cleanup:
        values, common = None, None
        try:
            if job.rank == 0:
                values, common = _read(job, path, cleanup.enter_context(files.opened(path)))
        except Exception as error:
            kind = next((kind for kind in (FileNotFoundError, OSError) if isinstance(error, kind)), ValueError)
            _from_rank_0(job, kind(str(error)))
            raise
        common = _from_rank_0(job, common)
        if isinstance(common, Exception):
            raise common
        cleanup.enter_context(Signals()).hold()
        with job.lock:
            job.outside.start(job.tree)
            job.overwrite(values, common.retyped)
            survey, lost = job.survey(), []
            if common.outside is not None:
                lost += job.outside.restore(survey, common.outside, job.device)
            own = common.ranks[job.rank] if job.rank < len(common.ranks) else None
            if own is not None:
                lost += restore_generators(survey, own["generators"])
            job.go_back_to(own["data"] if own else None)
    _warn(f"{path} does not fit the code as it is now, so {{}} could not be restored", lost)


def _read(job: JobState, path: files.FilePath, saved: Any) -> tuple[dict[Path, Any], _Common]:
    own = data_of(job.contents())
    if not isinstance(saved, dict) or not own.keys() <= saved.keys():
        raise ValueError(f"{path} is not a checkpoint that Trainer.save wrote; rt.load can read it")
    saved = data_of(saved)
    free = take_free_attributes(own, saved, job.fixed_attributes)
    parts = {name: with_new_fields(trees.leaves_by_path(saved[name]), own[name]) for name in own}
    lines = [line for name in own for line in differences(name, trees.leaves_by_path(own[name]), parts[name])]
    files.refuse_differences(path, lines)
    values = {(name, *keys): leaf for name, part in parts.items() for keys, leaf in part.items()}
    numbers = {keys: values[keys] for keys, leaf in trees.leaves_by_path(own).items() if is_untyped(leaf)}
    outside = saved.get("outside")
    outside = outside if job.ranks is None else _in_memory(outside)
    return values, _Common(_in_memory(numbers | free), outside, _in_memory(saved.get("ranks", [])))


def _in_memory(tree: Any) -> Any:
    return trees.map_leaves(lambda leaf: leaf.read() if isinstance(leaf, Stored) else leaf, tree)


def _from_rank_0(job: JobState, outcome: Any) -> Any:
    if job.ranks is None:
        return outcome
    job.ranks.meet("Trainer.restore")
    return job.ranks.gather(outcome)[0]


def _warn(message: str, paths: list[Path]) -> None:
    if paths:
        before, _, after = message.rpartition("{}")
        warnings.warn(before + ", ".join(map(trees.dotted, paths)) + after, RuntimeWarning, 4)
