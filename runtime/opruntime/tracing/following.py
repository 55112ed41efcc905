"""Arrays that share memory in NumPy in a way that no path of views describes, or only on some runs."""

from collections.abc import Callable, Sequence

from opruntime.ir.graph import Value
from opruntime.primitives.dispatch import state
from opruntime.tracing.tensor import Storage, Tensor, handle, read, storage_of, write


class Follower(Storage):
    """A traced copy that shows later writes to its `sources`, and may pass its own on to them.

    All that changes lies in plain storages, so a branch or a loop undoes and carries those writes like any others.
    """

    __slots__ = ("_copy", "_on_change", "_refresh", "_seen", "sources")

    def __init__(
        self,
        copy: Tensor,
        sources: Sequence[Tensor],
        refresh: Callable[[Value], Value],
        on_change: Callable[[Value], None] | None,
    ) -> None:
        self._copy, self.sources, self._refresh, self._on_change = copy, sources, refresh, on_change
        self._seen = self._versions()
        self.layout, self.unless_written = copy._storage.layout, copy._storage.unless_written
        self.origin = self.on_write = None
        self.is_exposed = False
        self.owner = state.context

    def _versions(self) -> list[int]:
        return [storage_of(source).value.serial for source in self.sources]

    @property
    def value(self) -> Value:
        own = read(self._copy)
        return own if self._versions() == self._seen else self._refresh(own)

    @value.setter
    def value(self, value: Value) -> None:
        if self._on_change is not None:
            self._on_change(value)
        write(self._copy, value)


def following(
    copy: Tensor,
    sources: Sequence[Tensor],
    refresh: Callable[[Value], Value],
    on_change: Callable[[Value], None] | None = None,
) -> Tensor:
    """The new traced tensor `copy`, whose value is `refresh` of its own once any of `sources` has been written.

    `on_change` is given each value that is written to it.
    """
    if copy._is_scalar or not sources:
        return copy
    return handle(Follower(copy, sources, refresh, on_change), writeable=copy._writeable)
