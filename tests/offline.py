"""Compile real launches for a GPU that isn't there, and look at the result.

with recorded_launches() as launches:
    run_tail(x, tail, out)  # CPU tensors, or meta tensors of any size: nothing runs
binary = launches[0].compile(90)
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

# The most shared memory that one program may use, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
ARCHITECTURES = tuple(SHARED_MEMORY)


@dataclass
class Binary:
    kernel: triton.compiler.CompiledKernel
    architecture: int

    def _dump(self, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            return subprocess.run(
                [triton.knobs.nvidia.cuobjdump.path, option, file.name],
                capture_output=True,
                text=True,
                check=True,
            ).stdout

    @property
    def ptx(self):
        return self.kernel.asm["ptx"]

    @functools.cached_property
    def sass(self):
        return self._dump("-sass")

    @functools.cached_property
    def _usage(self):
        return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", self._dump("-res-usage"))}

    @property
    def registers(self):
        return self._usage["REG"]

    @property
    def spilled_bytes(self):
        return self._usage["STACK"] + self._usage["LOCAL"]

    @property
    def shared_bytes(self):
        return self.kernel.metadata.shared

    @property
    def vector_loads(self):
        """How many instructions read 16 bytes of global memory per thread."""
        return len(re.findall(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg\.shared", self.ptx))

    @property
    def vector_stores(self):
        return len(re.findall(r"st\.global\S*\.(v4\.b32|v2\.b64)", self.ptx))

    def assert_fits(self):
        assert self.shared_bytes <= SHARED_MEMORY[self.architecture]
        assert self.spilled_bytes == 0


@dataclass
class Launch:
    function: JITFunction
    grid: tuple
    args: tuple
    kwargs: dict

    @property
    def name(self):
        return self.function.__name__

    def _bind(self, architecture):
        backend = make_backend(GPUTarget("cuda", architecture, 32))
        binder = create_function_from_signature(self.function.signature, self.function.params, backend)
        return backend, *binder(*self.args, **self.kwargs)

    @property
    def arguments(self):
        """In the order of the kernel's parameters."""
        return tuple(self._bind(90)[1].values())

    @property
    def variant(self):
        """Launches with equal variants share one compiled kernel."""
        return self.name, str(self._bind(90)[2:])

    def compile(self, architecture):
        backend, *bound = self._bind(architecture)
        options, signature, constexprs, attrs = self.function._pack_args(backend, self.kwargs, *bound)
        source = ASTSource(self.function, signature, constexprs, attrs)
        return Binary(triton.compile(source, target=backend.target, options=options.__dict__), architecture)


@contextlib.contextmanager
def recorded_launches():
    """Collect the launches made inside the block instead of running them."""
    launches = []

    def record(function, *args, grid, warmup, **kwargs):
        launches.append(Launch(function, grid, args, kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", record)
        yield launches
