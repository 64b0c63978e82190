"""A 64-bit checksum of each of many tensors, in one launch.

The checksum is the sum, modulo 2⁶⁴, of a tensor's 32-bit words, each times an odd 64-bit key that is a hash
of its position. One flip changes it by a key times a power of two below 2³², which is never 0. Flips in
several words cancel only if their keys are in a particular relation: for keys that behave as random, the
chance is at most 2⁻³², reached when only the words' top bits flip.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_WORDS = 4096  # per program


@triton.jit
def _keys(position):
    """SplitMix64's output for each position, made odd."""
    state = (position.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return (state ^ (state >> 31)) | 1


@triton.jit
def _checksum_kernel(chunks, sums, WORDS: tl.constexpr):
    """A row of `chunks` is a piece of one tensor: address, bytes, position of the first word, tensor."""
    chunk = chunks + 4 * tl.program_id(0).to(tl.int64)
    address, size = tl.load(chunk), tl.load(chunk + 1).to(tl.int32)
    word = tl.arange(0, WORDS)
    if (address | size) % 16 == 0:
        aligned = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)
        values = tl.load(aligned + word, word < size // 16 * 4, 0)
    else:
        values = tl.zeros([WORDS], tl.uint32)
        for index in tl.range(4, loop_unroll_factor=1):
            byte = 4 * word + index
            loaded = tl.load(address.to(tl.pointer_type(tl.uint8)) + byte, byte < size, 0)
            values = (values >> 8) | (loaded.to(tl.uint32) << 24)
    total = tl.sum(values.to(tl.uint64) * _keys(tl.load(chunk + 2) + word))
    tl.atomic_add(sums + tl.load(chunk + 3), total.to(tl.int64, bitcast=True), sem="relaxed")


class Checksummer:
    """Checksums of the memory under contiguous tensors of any dtype, all on one device.

    It keeps that memory alive, and goes on reading it if a tensor is given other storage.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1:
            raise ValueError(f"The tensors must be on one device, but are on {sorted(map(str, devices))}.")
        self._tensors = [tensor.detach() for tensor in tensors]
        chunks = []
        for index, tensor in enumerate(self._tensors):
            if not tensor.is_contiguous():
                raise ValueError(f"Tensor {index} is not contiguous: its strides are {tensor.stride()}.")
            address, size = tensor.data_ptr(), tensor.nbytes
            for start in range(0, size, 4 * _WORDS):
                chunks.append((address + start, min(size - start, 4 * _WORDS), start // 4, index))
        self._chunks = torch.tensor(chunks, dtype=torch.int64, device=devices.pop() if devices else None)

    def __call__(self) -> Tensor:
        """An int64 checksum per tensor, on the device, without waiting for it."""
        sums = self._chunks.new_zeros(len(self._tensors))
        if len(self._chunks):
            with torch.cuda.device_of(sums):
                _checksum_kernel[(len(self._chunks),)](self._chunks, sums, WORDS=_WORDS, num_warps=8)
        return sums
