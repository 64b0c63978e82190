from pathlib import Path

import pytest

from rangetriton.errors import RangetritonError
from rangetriton.loading.labels import labels_from_csv


def read(folder, content, files=("a.jpg", "sub/b.jpg")):
    (folder / "labels.csv").write_bytes(content)
    return labels_from_csv(folder / "labels.csv", [folder / "data" / f for f in files], Path(folder, "data"))


@pytest.mark.parametrize(
    "content",
    [
        b"file,label\na.jpg,cat\nsub/b.jpg,dog\nother.jpg,cow",
        b"\xef\xbb\xbfLabel;File Name\r\ncat;a.jpg\r\n;\r\ndog;sub\\b.jpg\r\n",
        b"Labels, second try\n\nid\tpath\tclass\n1\t./data/a.jpg\tcat \n2\tdata/sub/b.jpg\tdog\n",
        b'"ImageId", "label"\r"a", "cat"\r"b", "dog"\r"b", "dog"\r',
    ],
)
def test_csv_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.jpg,cat\nb.jpg,dog", "header line"),
        (b"file,label\na.jpg,cat", r"no row for .*b\.jpg"),
        (b"file,label\na.jpg,cat\nb.jpg", "line 3: b.jpg has no label"),
        (b"file,label\na.jpg,cat\na.jpg,cow\nb.jpg,dog", "'cat' on line 2 but 'cow' on line 3"),
        ("file,label".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_csv_faults_are_named(tmp_path, content, message):
    with pytest.raises(RangetritonError, match=message):
        read(tmp_path, content)


def test_a_bare_name_must_mean_one_image(tmp_path):
    with pytest.raises(RangetritonError, match="line 2, could mean"):
        read(tmp_path, b"file,label\na.jpg,cat", ["x/a.jpg", "y/a.jpg"])
