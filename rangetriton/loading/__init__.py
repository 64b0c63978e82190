"""Models, preprocessing, images and labels, from names and files."""

from rangetriton.loading.batches import Batches
from rangetriton.loading.classes import Classes
from rangetriton.loading.decoding import Sample
from rangetriton.loading.images import Images, load_images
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
