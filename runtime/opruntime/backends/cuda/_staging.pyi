from opruntime.backends.cuda.kernel import Kernel

COPY_SPANS: Kernel
