"""With `--nvrtc`, compiles every kernel that the tests generated with the real NVRTC, when they have finished.

That takes another process, since `cupy` is the simulated one in this one. The disk cache skips known kernels.
"""

import pickle
import subprocess
import sys

import pytest

CAPABILITY = 90


class RealNvrtc:
    def __init__(self):
        from opruntime.backends.cuda.compiler import Compiler

        self._kernels = {}
        self._outcome = ""
        images = Compiler.images

        def recording(compiler, kernels):
            modules = images(compiler, kernels)  # a kernel that is broken on purpose raises here
            self._kernels.update({kernel: None for _, held in modules for kernel in held})
            return modules

        Compiler.images = recording

    def pytest_sessionfinish(self, session):
        done = compile_for_real(self._kernels)
        self._outcome = (done.stdout + done.stderr).decode()
        if done.returncode:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self._outcome += "\nFAILED: the real NVRTC is missing, or rejected a kernel"

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("NVRTC")
        terminalreporter.write_line(self._outcome)


def compile_for_real(kernels, capability=CAPABILITY):
    command = [sys.executable, "-P", __file__, str(capability)]
    return subprocess.run(command, input=pickle.dumps(list(kernels)), capture_output=True)


def _compile_standard_input(capability):
    from opruntime.backends.cuda.compiler import Compiler

    modules = Compiler(capability).images(pickle.load(sys.stdin.buffer))
    for image, kernels in modules:
        assert image.startswith(b"\x7fELF")
        assert all(f".text.{kernel.name}".encode() in image for kernel in kernels)
    print(f"{sum(len(kernels) for _, kernels in modules)} kernels compile to cubins for sm_{capability}")


if __name__ == "__main__":
    _compile_standard_input(int(sys.argv[1]))
