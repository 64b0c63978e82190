import threading

import pytest
import torch

from rangetriton.loading import Batches, Classes, Preprocessing, batches, load_images

CPU = torch.device("cpu")


@pytest.mark.parametrize(("cached_images", "decodes"), [(0, 14), (3, 11), (9, 7)])
def test_every_pass_is_the_same_and_the_cache_is_bounded(
    tmp_path, write_image, monkeypatch, cached_images, decodes
):
    for number in range(7):
        write_image(f"{number % 2}/{number}.png", (20 + number, 30))
    samples = load_images(tmp_path, Classes(2)).samples
    preprocess, calls = Preprocessing((8, 8)), []
    monkeypatch.setattr(batches, "MAX_CACHED_BYTES", cached_images * 3 * 8 * 8 * 4)
    data = Batches(samples, lambda image: calls.append(1) or preprocess(image), 3, CPU, torch.float32)
    expected = torch.stack([preprocess(sample.image()) for sample in samples])
    for _ in range(2):
        images, labels = zip(*data, strict=True)
        assert torch.equal(torch.cat(images), expected)
        assert torch.cat(labels).tolist() == [0, 0, 0, 0, 1, 1, 1]
        images[0].zero_()
    assert (len(data), len(calls)) == (3, decodes)


def test_work_runs_ahead_of_the_consumer_but_not_far():
    started, second_started = [], threading.Event()

    def work(number):
        started.append(number)
        if number == 1:
            second_started.set()
        return number

    results = batches.map_ahead(work, range(1000))
    assert next(results) == 0
    assert second_started.wait(30)
    assert len(started) <= 13
    assert list(results) == list(range(1, 1000))
