import torch
from PIL import Image
from torchvision import transforms

from rangetriton.loading import Batches, Classes, Preprocessing, load_images


def test_every_pass_gives_torchvisions_pixels_and_the_labels(tmp_path, write_image):
    for number in range(7):
        write_image(f"{number % 2}/{number}.jpg", (20 + number, 30))
    samples = load_images(tmp_path, Classes(2)).samples
    own = Preprocessing((14, 14))
    steps = transforms.Resize(16), transforms.CenterCrop(14), transforms.ToTensor()
    oracle = transforms.Compose([*steps, transforms.Normalize(own.mean, own.std)])
    expected = torch.stack([oracle(Image.open(sample.path)) for sample in samples])
    data = Batches(samples, own, 3, torch.device("cpu"), torch.float32)
    for _ in range(2):
        images, labels = zip(*data, strict=True)
        assert torch.equal(torch.cat(images), expected)
        assert [part.tolist() for part in labels] == [[0, 0, 0], [0, 1, 1], [1]]
        images[0].zero_()
    assert len(data) == 3
