"""Models, preprocessing, images and labels, from names and files."""

from rangetriton.loading.batches import Batches
from rangetriton.loading.images import Images, Sample, load_images
from rangetriton.loading.labels import Classes
from rangetriton.loading.models import LoadedModel, load_model
from rangetriton.loading.photos import bundled_photos
from rangetriton.loading.preprocessing import Preprocessing

__all__ = [
    "Batches",
    "Classes",
    "Images",
    "LoadedModel",
    "Preprocessing",
    "Sample",
    "bundled_photos",
    "load_images",
    "load_model",
]
