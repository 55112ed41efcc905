"""What every back end provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from opruntime.backends._arguments import PackedArguments
from opruntime.backends._slots import DeviceAddress
from opruntime.ir.graph import Node
from opruntime.ir.kernel import Buffer, Home, KernelSpec, Ref
from opruntime.ir.symbolic import Expr, Size, Symbol

Array = Any  # numpy.ndarray or cupy.ndarray


class Fault(Exception):  # noqa: N818 - the executor turns it into the error that the user sees
    """A `check_index` failed. The arguments are its fault code, the index and the size."""


class Stream(Protocol):
    def launch(self, function: Any, arguments: PackedArguments) -> None:
        """Run or capture one call. The words are `arguments.resolve()`, and must be copied if kept."""


class Launch(NamedTuple):
    """A call of `function`, whatever that is to the back end's streams, on an array of int64 words.

    A word is a size, or a `Ref`, which stands for the address of its first element.
    """

    function: Any
    words: Sequence[Size | Ref]


class KernelMod:
    """How one node runs. It is made once; a resize only evaluates the sizes named here."""

    __slots__ = ("keep_alive", "launches", "work", "workspaces", "zeroed")

    def __init__(self, work: Size = 1, *launches: Launch) -> None:
        self.work = work  # when this is 0 the node is skipped
        self.launches = list(launches)
        self.workspaces: list[Buffer] = []
        self.zeroed: list[Buffer] = []  # cleared whole before every launch and replay
        self.keep_alive: Any = None  # owns whatever the words point to outside the graph's buffers

    def workspace(self, dtype: np.dtype[Any], count: Size, *, zeroed: bool = False) -> Ref:
        """Arena memory, 64-byte aligned, that lasts for this node's launches."""
        buffer = Buffer(Home.ARENA, dtype, count)
        self.workspaces.append(buffer)
        if zeroed:
            self.zeroed.append(buffer)
        return Ref(buffer, (count,), (1,))


class Binding(Protocol):
    """Connects one graph's slots to the caller's arrays, and its launches to the device.

    A run is `enter`, then any number of `place_result`, launches on `stream`, replays and
    `wait`, then `leave`. A run that fails ends with `abandon` instead.
    """

    stream: Stream

    def enter(self, arrays: list[Array]) -> object:
        """Point the input slots at `arrays`, or at copies. NumPy arrays are accepted on every device."""

    def place_result(self, index: int, shape: tuple[int, ...]) -> object:
        """Point result slot `index` at row-major memory of this shape."""

    def capture(self, walk: Callable[[Stream], None]) -> Callable[[], None]:
        """Record what `walk` launches, running nothing, and return what replays it."""

    def wait(self) -> None:
        """Before the host reads memory: raise `Fault` if a launch so far has faulted."""

    def leave(self) -> list[Array]:
        """Finish the writes to the caller's arrays and return the results, which the caller now owns."""

    def abandon(self) -> None:
        """End a failed run, leaving the binding ready for the next one."""


class Device(ABC):
    name: str  # "cpu" or "cuda:N"
    xp: ModuleType  # numpy or cupy
    zeroing: Any  # the function of a launch that takes an address and a number of bytes
    sums_columns = False  # whether loops may hold `column_sum`
    gathers_in_loops = False  # or `gather`
    repeats_scattered_slices = False  # whether a scatter's values may be one slice, broadcast along the indices
    half_matmul = False
    has_epilogues = True  # whether matmul takes a broadcast addend and relu at no further launch
    panel_bytes = 0  # the width of the panels that `pack` makes, if it has that kernel
    loop_threads = 1  # among how many a loop may share its batch: see passes/side_by_side.py
    has_costly_launches = False  # whether passes/launches.py pays
    runs_before_capture = 0  # how often a new shape of a resizable graph is walked first
    captures_jumps = False  # whether a branch or a loop can be part of a replay
    joins_small_loops = False  # whether it has `program_kernel`
    undoes_writes = False  # whether it has the kernels of Note [Journals] in passes/journals.py, and `undoer`
    reads_sizes = False  # whether a launch can take late sizes from memory: see kernels/device_sizes.py
    shortest_blocked_attention = 64  # with fewer queries or keys, attention stores its scores
    max_loop_operands = 48  # loads and stores in one loop
    max_kernel_loops = 16

    @abstractmethod
    def kernels(self, specs: Sequence[KernelSpec]) -> list[KernelMod]:
        """A kernel for each spec of one graph, compiled and loaded."""

    def has_kernel(self, node: Node) -> bool:
        """For the node of a `Composite`."""
        return False

    def can_evaluate(self, expression: Expr) -> bool:
        """If it `reads_sizes`: whether a launch can compute this from its parts."""
        raise NotImplementedError

    def read_sizes_at_launch(self, module: KernelMod, cells: Mapping[Symbol, Ref], fault_code: int) -> None:
        """If it `reads_sizes`: free the module's words and work of these symbols. An overflow gives the fault."""
        raise NotImplementedError

    def zero_fill(self, buffer: Buffer) -> Launch:
        return Launch(self.zeroing, [Ref(buffer, (buffer.count,), (1,)), buffer.count * buffer.dtype.itemsize])

    def program_kernel(
        self, parts: Sequence[tuple[KernelSpec, KernelMod]], cells: Mapping[Symbol, Ref], overflow: int
    ) -> KernelMod:
        """One kernel for the nodes of a loop, from its first jump to its last."""
        raise NotImplementedError

    def undoer(self, journal: Ref) -> Callable[[], object]:
        """What puts back all that the journal has saved, and empties it."""
        raise NotImplementedError

    @abstractmethod
    def binding(
        self, inputs: Sequence[DeviceAddress], written: Sequence[bool], results: Sequence[DeviceAddress], arena: Any
    ) -> Binding:
        """`written` marks the inputs that kernels write. Bindings of one `arena` must not run at the same time."""

    @abstractmethod
    def allocate(self, size: int) -> Array:
        """`size` uninitialised bytes as a uint8 array, aligned to at least 64."""

    @abstractmethod
    def address(self, array: Array) -> int:
        """The address of the array's first element."""

    @abstractmethod
    def view(
        self, owner: Any, address: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Array:
        """An array over memory that `owner` keeps alive. Strides are in bytes, and may be negative."""

    @abstractmethod
    def upload(self, array: Array) -> Array:
        """`array` on this device: itself if it is here already."""

    def constant(self, array: Array) -> Array:
        """`upload`, for an array that a graph keeps and may use on any stream."""
        return self.upload(array)

    @abstractmethod
    def download(self, array: Array) -> np.ndarray[Any, Any]:
        """A NumPy array with the values of this device's `array`: itself on the CPU."""

    @abstractmethod
    def synchronize(self) -> None: ...
