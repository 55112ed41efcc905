"""The tree and the arrays that a traced loop passes from one iteration to the next."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.control_flow.aliases import outer_arrays, sharing_with, standing_for
from opruntime.control_flow.regions import Region
from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.ops.conversion import converted
from opruntime.primitives.control import defined_symbols
from opruntime.primitives.dispatch import apply, state
from opruntime.primitives.views import CARRIED
from opruntime.tracing.tensor import (
    Storage,
    Tensor,
    as_tensor,
    handle,
    is_array,
    is_tensor,
    read,
    storage_of,
    wrap,
    write,
)
from opruntime.transforms.leaves import (
    PYTHON_NUMBERS,
    check_same_type,
    is_numeric,
    mismatch,
    paired_leaves,
)

Path = tuple[Any, ...]


def for_body(carry: Any) -> Any:
    """Each iteration gets containers of its own, as in JAX, so the body may rebind their items."""
    return state.context.give_to_body(trees.map_leaves(lambda leaf: leaf, carry))


class Carry:
    """What changes from iteration to iteration, found by tracing the body once on `init` itself.

    That is the `carried` leaves, which the body replaces, and the `written` storages, which it changes in place.
    """

    def __init__(self, name: str, body_name: str, init: Any, body_fn: Callable[[Any], Any]) -> None:
        self._name, self._body_name = name, body_name
        self._both = f"{name}: init and the result of {body_name}"
        init = state.context.opened(init)
        self.init = init = models.map_leaves(lambda leaf: as_tensor(leaf) if is_array(leaf) else leaf, init)
        self.leaves = models.leaves_by_path(init)
        self.carried: dict[Path, tuple[np.dtype[Any], bool]] = {}  # its dtype, and whether it is a scalar
        self._orders: dict[Path, tuple[int, ...] | None] = {}
        self._storages: dict[Path, list[Storage]] = {}
        self._passed_on: dict[Path, list[Tensor]] = {}  # the outer arrays that the body returns in place of new ones
        region = Region()
        region.run(lambda: self._compare(body_fn(models.map_leaves(lambda leaf: leaf, init))))
        self.written = list(region.writes)

    def _write_error(self, path: Path) -> Exception:
        problem = (
            f"{self._name}: {self._body_name} writes to {trees.spell('init', path)} in place, and also replaces it"
        )
        return trace_error(problem, "Return that same array in its place, or compute a new one without writing.")

    def _compare(self, result: Any) -> None:
        for path, (before, after) in paired_leaves(self._both, self.leaves, models.leaves_by_path(result)).items():
            if before is after and models.is_setting(path, before):
                continue
            if not (is_numeric(before) and is_numeric(after)):
                if is_numeric(before) or is_numeric(after) or before != after:
                    raise mismatch(f"{self._both} differ at {trees.spell('result', path)}: {before!r} and {after!r}")
            elif before is not after or not is_tensor(before) or before._is_scalar or self._is_repeated(before):
                self._carry(path, before, after)

    def _is_repeated(self, tensor: Any) -> bool:
        """Then a body that returns it may have taken it from another place, which holds something else next time."""
        return sum(leaf is tensor for leaf in self.leaves.values()) > 1

    def _carry(self, path: Path, before: Any, after: Any) -> None:
        tensors = [as_tensor(leaf) for leaf in (before, after) if type(leaf) not in PYTHON_NUMBERS]
        if len(tensors) == 2 and tensors[0].dtype != tensors[1].dtype:
            check_same_type(self._both, path, read(tensors[0]), read(tensors[1]), defined=set())
        numbers = [leaf.__class__() for leaf in (before, after) if type(leaf) in PYTHON_NUMBERS]
        dtype = np.result_type(*[tensor.dtype for tensor in tensors], *numbers)
        self.carried[path] = dtype, all(tensor._is_scalar for tensor in tensors)
        orders = {tensor._layout.order_of_copy() for tensor in tensors}
        self._orders[path] = orders.pop() if len(orders) == 1 else None
        self._storages[path] = [storage_of(tensor) for tensor in tensors]
        self._passed_on[path] = [] if type(after) in PYTHON_NUMBERS else outer_arrays(tensors[-1])

    def trace(self, iteration: Callable[[list[Value]], list[Value]]) -> tuple[Region, list[Value], list[Value]]:
        """The body for any iteration, what it starts from, and what `iteration` gives: `next_values`, and maybe more.

        On `init` itself a constant may have hidden a write, as in a branch that the first iteration does not take.
        """
        while True:
            starts, known = self._starts(), len(self.written)
            region = Region(starts)
            ends = region.run(partial(iteration, starts))
            if len(self.written) == known:
                self._check(region, starts, ends)
                return region, starts, ends

    def _check(self, region: Region, starts: Sequence[Value], ends: Sequence[Value]) -> None:
        for path, storages in self._storages.items():
            if any(storage in self.written for storage in storages):
                raise self._write_error(path)
        if not region.writes.keys() <= set(self.written):
            problem = f"{self._name}: an array is written outside {self._body_name}"
            raise trace_error(problem, f"Do that in {self._body_name}.")
        for path, start, end in zip(self.carried, starts, ends, strict=False):
            check_same_type(self._both, path, start, end, defined_symbols(region.nodes))

    def finish(self, results: Sequence[Value], is_skipped: Value | None) -> Any:
        """Do the loop's writes, and give its last tree. `is_skipped` is None if the body is sure to run."""
        for storage, value in zip(self.written, results[len(self.carried) :], strict=False):
            write(handle(storage), value)
        return models.map_with_paths(partial(self._with_aliases, is_skipped), self.tree_of(results))

    def _with_aliases(self, is_skipped: Value | None, path: Path, result: Any) -> Any:
        if path not in self.carried:
            return result
        arrays = {at: leaf for at, leaf in self.leaves.items() if is_tensor(leaf) and not leaf._is_scalar}
        if self._passed_on[path]:  # which array ends up here depends on the number of iterations
            moved = [array for passed in self._passed_on.values() for array in passed]
            return sharing_with(result, [*moved, *([arrays[path]] if path in arrays else [])], f"rt.{self._name}")
        return standing_for(result, [(is_skipped, arrays[path])] if is_skipped and path in arrays else [])

    def _starts(self) -> list[Value]:
        carried = [converted(self.leaves[path], dtype) for path, (dtype, _) in self.carried.items()]
        return [apply(CARRIED, (value,)) for value in carried + [storage.value for storage in self.written]]

    def tree_of(self, values: Sequence[Value]) -> Any:
        tensors = {
            path: wrap(value, scalar=is_scalar, order=self._orders[path])
            for (path, (_, is_scalar)), value in zip(self.carried.items(), values, strict=False)
        }
        return models.map_with_paths(tensors.get, self.init)

    def next_values(self, body_fn: Callable[[Any], Any], values: Sequence[Value]) -> list[Value]:
        for storage, value in zip(self.written, values[len(self.carried) :], strict=True):
            storage_of(handle(storage)).value = value
        result = models.leaves_by_path(body_fn(self.tree_of(values)))
        carried = [self._next_value(path, result[path]) for path in self.carried]
        touched = state.context.touched.items()
        self.written += [each for each, before in touched if each.value is not before and each not in self.written]
        return carried + [storage.value for storage in self.written]

    def _next_value(self, path: Path, leaf: Any) -> Value:
        """A Python number is carried as an array, which may promote a float that the number would not have."""
        dtype = self.carried[path][0]
        if type(leaf) in PYTHON_NUMBERS or as_tensor(leaf).dtype.kind == dtype.kind:
            return converted(leaf, dtype)
        return read(as_tensor(leaf))
