"""A layer's shapes as compile-time constants, and where a tile's rows lie in them.

A row is one output position of one sample. Only the batch size is left to run time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rangetriton.kernels.layout import needs_wide_offsets
from rangetriton.kernels.operands import Layer


class View(NamedTuple):
    """The sizes and strides of a [sample, channel, height, width] tensor, without its batch size."""

    channels: int
    height: int
    width: int
    sample_stride: int
    channel_stride: int
    height_stride: int
    width_stride: int


def view_of(tensor: Tensor) -> View:
    """The stride of an axis of length one means nothing, so it becomes what a dense tensor would have."""
    samples, channels, height, width = tensor.shape
    sample_stride, channel_stride, height_stride, width_stride = tensor.stride()
    if channels == 1:
        channel_stride = 1
    if width == 1:
        width_stride = (
            height_stride if height > 1 else sample_stride if samples > 1 else channels * channel_stride
        )
    if height == 1:
        height_stride = width * width_stride
    if samples == 1:
        sample_stride = max(height * height_stride, channels * channel_stride)
    return View(channels, height, width, sample_stride, channel_stride, height_stride, width_stride)


@triton.constexpr_function
def is_matrix(view):
    """Whether all positions of all samples are evenly spaced."""
    line = view.width * view.width_stride
    return view.height_stride == line and view.sample_stride == view.height * line


def extent(tensor: Tensor) -> int:
    """The number of elements from the tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def index_type(*tensors: Tensor | None) -> tl.dtype:
    largest = max(max(extent(tensor), tensor.numel()) for tensor in tensors if tensor is not None)
    return tl.int64 if needs_wide_offsets(largest) else tl.int32


class Sweep(NamedTuple):
    """How a layer's window moves over its input, and the size of the result."""

    channels: int
    height: int
    width: int
    window_height: int
    window_width: int
    stride_height: int
    stride_width: int
    padding_height: int
    padding_width: int
    dilation_height: int
    dilation_width: int


def sweep_of(x: Tensor, layer: Layer) -> Sweep:
    channels, _, *window = layer.weight.shape
    axes = zip(x.shape[2:], window, layer.stride, layer.padding, layer.dilation, strict=True)
    size = [(length + 2 * pad - gap * (taps - 1) - 1) // step + 1 for length, taps, step, pad, gap in axes]
    return Sweep(channels, *size, *window, *layer.stride, *layer.padding, *layer.dilation)


class Rows(NamedTuple):
    """A tile's rows, as [rows, 1] tensors. Rows that overhang repeat one that exists, so loads need no mask."""

    sample: tl.tensor
    h: tl.tensor
    w: tl.tensor
    position: tl.tensor  # within the sample
    index: tl.tensor  # within the batch
    valid: tl.tensor
    first_sample: tl.tensor
    last_sample: tl.tensor


@triton.jit
def consecutive_rows(first, samples, ROWS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    POSITIONS: tl.constexpr = HEIGHT * WIDTH
    last = samples.to(first.dtype) * POSITIONS - 1
    wanted = first + tl.arange(0, ROWS)[:, None]
    index = tl.minimum(wanted, last)
    position = index % POSITIONS
    last_sample = tl.minimum(first + ROWS - 1, last) // POSITIONS
    h, w = position // WIDTH, position % WIDTH
    return Rows(index // POSITIONS, h, w, position, index, wanted <= last, first // POSITIONS, last_sample)


class Box(NamedTuple):
    """A tile whose rows are a block of samples × height × width, each a power of two."""

    samples: int
    height: int
    width: int


@triton.jit
def box_rows(corner, samples, BOX: tl.constexpr, SWEEP: tl.constexpr, SHRINK: tl.constexpr):
    """The rows of the box at `corner`, in maps that pooling has made `SHRINK` times smaller each way."""
    TALL: tl.constexpr = BOX.height // SHRINK
    BROAD: tl.constexpr = BOX.width // SHRINK
    HEIGHT: tl.constexpr = SWEEP.height // SHRINK
    WIDTH: tl.constexpr = SWEEP.width // SHRINK
    row = tl.arange(0, BOX.samples * TALL * BROAD)[:, None]
    sample = corner[0] + row // (TALL * BROAD)
    h = corner[1] // SHRINK + row // BROAD % TALL
    w = corner[2] // SHRINK + row % BROAD
    valid = sample < samples
    sample = tl.minimum(sample, samples - 1)
    if HEIGHT % TALL != 0 or WIDTH % BROAD != 0:
        valid &= (h < HEIGHT) & (w < WIDTH)
        h, w = tl.minimum(h, HEIGHT - 1), tl.minimum(w, WIDTH - 1)
    position = h * WIDTH + w
    last_sample = tl.minimum(corner[0] + BOX.samples, samples) - 1
    return Rows(sample, h, w, position, sample * (HEIGHT * WIDTH) + position, valid, corner[0], last_sample)


@triton.jit
def row_offsets(rows, VIEW: tl.constexpr):
    """Where each row starts in a tensor whose maps have the size that the rows were made for."""
    if is_matrix(VIEW):
        offsets = rows.index * VIEW.width_stride
    else:
        offsets = rows.sample * VIEW.sample_stride + rows.h * VIEW.height_stride + rows.w * VIEW.width_stride
    return offsets


@triton.jit
def window_offsets(rows, X: tl.constexpr, SWEEP: tl.constexpr):
    """Where each row's window starts in the input; before the map, if it starts in the padding."""
    if SWEEP.height == X.height and SWEEP.width == X.width and SWEEP.stride_height * SWEEP.stride_width == 1:
        offsets = row_offsets(rows, X)
    else:
        offsets = rows.sample * X.sample_stride
        offsets += rows.h * (SWEEP.stride_height * X.height_stride)
        offsets += rows.w * (SWEEP.stride_width * X.width_stride)
    return offsets - (SWEEP.padding_height * X.height_stride + SWEEP.padding_width * X.width_stride)


@triton.jit
def load_tap(windows, rows, down, across, mask, X: tl.constexpr, SWEEP: tl.constexpr):
    """The input under one tap of each window, or zero where that is padding or masked."""
    h = down * SWEEP.dilation_height
    w = across * SWEEP.dilation_width
    if SWEEP.padding_height != 0:
        line = rows.h * SWEEP.stride_height - SWEEP.padding_height + h
        mask = mask & (line >= 0) & (line < X.height)
    if SWEEP.padding_width != 0:
        column = rows.w * SWEEP.stride_width - SWEEP.padding_width + w
        mask = mask & (column >= 0) & (column < X.width)
    index: tl.constexpr = rows.index.dtype
    return tl.load(
        windows + (tl.cast(h, index) * X.height_stride + tl.cast(w, index) * X.width_stride), mask, 0.0
    )


@triton.jit
def below(index, LIMIT: tl.constexpr, STEP: tl.constexpr):
    """`index < LIMIT`, which costs nothing when tiles of `STEP` end exactly there."""
    return tl.full(index.shape, True, tl.int1) if LIMIT % STEP == 0 else index < LIMIT
