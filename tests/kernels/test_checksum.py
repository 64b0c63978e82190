import pytest
import torch

from rangetriton.kernels.checksum import Checksummer
from tests.kernels.cases import checksum_of


def test_equals_the_definition_at_any_size_and_alignment(kernel_device):
    memory = torch.randint(256, (40_000,), dtype=torch.uint8)
    spans = [(0, 40_000), (0, 16_384), (0, 0), (0, 1), (16, 23), (3, 20_000), (4, 36)]
    on_device = memory.to(kernel_device)
    sums = Checksummer([on_device[start:stop] for start, stop in spans])()
    assert sums.dtype == torch.int64
    expected = [checksum_of(memory[start:stop].numpy().tobytes()) for start, stop in spans]
    assert [value % 2**64 for value in sums.tolist()] == expected


def test_reads_any_dtype(kernel_device):
    weight = torch.randn(4, 3, 2, 5, device=kernel_device)
    flags = torch.tensor([True, False, True], device=kernel_device)
    count = torch.tensor(7, device=kernel_device)
    tensors = [weight, torch.nn.Parameter(weight), weight.bfloat16(), flags, count]
    sums = [value % 2**64 for value in Checksummer(tensors)().tolist()]
    assert sums[0] == sums[1] != sums[2]
    assert sums[3:] == [checksum_of(b"\1\0\1"), checksum_of(b"\7")]


def test_every_single_flip_changes_that_tensor_alone(kernel_device):
    tensors = [torch.zeros(size, dtype=torch.uint8, device=kernel_device) for size in (5, 16)]
    checksummer = Checksummer(tensors)
    healthy = checksummer()
    for bit in range(40):
        tensors[0][bit // 8] ^= 1 << bit % 8
        assert (checksummer() != healthy).tolist() == [True, False]
        tensors[0].zero_()


def test_swapped_words_and_paired_sign_flips_are_seen(kernel_device):
    values = torch.tensor(
        [[1.0, 2.0, 3.0, 4.0], [2.0, 1.0, 3.0, 4.0], [-1.0, -2.0, 3.0, 4.0]], device=kernel_device
    )
    assert len(set(Checksummer(list(values))().tolist())) == 3


def test_no_tensors():
    assert Checksummer([])().tolist() == []


def test_a_tensor_with_gaps_is_refused():
    with pytest.raises(ValueError, match="not contiguous"):
        Checksummer([torch.zeros(8)[::2]])
