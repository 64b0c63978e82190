import torch

from rangetriton.runtime.alarms import AlarmCounts


def test_counts_add_up_across_batch_sizes_and_modes():
    counts, batches = AlarmCounts(), [torch.rand(size, 5) < 0.5 for size in (0, 3, 3, 0, 3, 1, 4, 4)]
    for number, alarmed in enumerate(batches):
        with torch.inference_mode(number % 2 == 1):
            counts.add(alarmed)
    assert counts.read(reset=True) == torch.cat(batches).sum(0).tolist()
    assert counts.read(reset=False) == []
