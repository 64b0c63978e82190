"""Run the real kernels in a test: on CUDA if there is one, else in Triton's interpreter.

`triton.jit` chooses between compiling and interpreting when it decorates, so `TRITON_INTERPRET` normally
holds for a whole process. Here every function stays a `JITFunction`, and its calls are redirected.
"""

import contextlib
import functools

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from rangetriton.kernels import rounding


@functools.cache
def _rewritten(fn):
    return InterpretedFunction(fn).rewrite()


def _sees_the_whole_language():
    """Triton patches the language modules that are among a function's globals."""
    return tl, core


def _launch(kernel, *args, grid, warmup, **kwargs):
    if warmup:
        return
    # Triton patches the language again at every inner call, slowly, and never undoes that. Once is enough.
    patches = interpreter._patch_lang(_sees_the_whole_language)
    try:
        with np.errstate(all="ignore"):
            interpreter.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(*args, **kwargs)
    finally:
        patches.restore()


@contextlib.contextmanager
def interpreted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(rounding, "INTERPRETED", tl.constexpr(True))
        patch.setattr(interpreter, "InterpretedFunction", JITFunction)  # for modules imported meanwhile
        patch.setattr(JITFunction, "run", _launch)
        patch.setattr(JITFunction, "__call__", lambda self, *args, **kw: _rewritten(self.fn)(*args, **kw))
        yield


@pytest.fixture
def kernel_device():
    """The device on which kernels run during this test."""
    if torch.cuda.is_available():
        yield torch.device("cuda")
    else:
        with interpreted():
            yield torch.device("cpu")
