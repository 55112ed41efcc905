from collections.abc import Callable, Sequence

from opruntime.backends._slots import DeviceAddress
from opruntime.backends.base import Binding
from opruntime.backends.cuda.gpu import Gpu
from opruntime.backends.cuda.stream import Timeline

CudaBinding: Callable[[Gpu, Timeline, Sequence[DeviceAddress], Sequence[bool], Sequence[DeviceAddress]], Binding]
