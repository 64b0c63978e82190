"""How tensor cores spread matrices over lanes. An operand is [rows, 8] words: 32 bytes of depth a row."""

import numpy as np

from tests.kernels.simulator.arithmetic import decode, encode
from tests.kernels.simulator.memory import swizzled


def left_from_registers(registers):
    return np.block([[registers[half + 2 * side].reshape(8, 4) for side in (0, 1)] for half in (0, 1)])


def right_from_registers(registers):
    return np.hstack([register.reshape(8, 4) for register in registers])


def from_shared(shared, descriptor, rows):
    """The given rows of a swizzled matrix whose depth is contiguous."""
    start, group_stride = (descriptor & 0x3FFF) << 4, (descriptor >> 32 & 0x3FFF) << 4
    line_bytes = {1: 128, 2: 64, 3: 32}[descriptor >> 62]
    addresses = (start + rows // 8 * group_stride + rows % 8 * line_bytes)[:, None] + 4 * np.arange(8)
    return shared[: len(shared) // 4 * 4].view(np.uint32)[swizzled(addresses, line_bytes) // 4]


def _values(words, kind):
    if kind == "tf32":
        return decode(words & 0xFFFFE000, "f32").astype(np.float64)  # they truncate
    return np.hstack([decode(words, kind), decode(words >> 16, kind)]).astype(np.float64)


def multiply_add(left, right, kind, sums):
    """One warp's 16 rows of the product, as registers."""
    product = np.einsum("mk,nk->mn", _values(left, kind), _values(right, kind))
    by_register = product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
    return encode(by_register + decode(np.array(sums), "f32"), "f32")


def transposed(register):
    """An 8×8 matrix of 16-bit values."""
    return (
        register.astype(np.uint32).view(np.uint16).reshape(8, 8).T.ravel().view(np.uint32).astype(np.uint64)
    )
