"""The package as users get it: built, installed elsewhere, and imported into their process."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

FIRST_USE = """
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).eval()
images = torch.ones(2, 3, 8, 8)
protected = rangetriton.protect(model, rangetriton.calibrate(model, images))
assert not protected.checked(images)[1].flagged.any()
images[1, 0, 0, 0] = torch.nan
assert protected.checked(images)[1].flagged.tolist() == [False, True]
"""

INSTALLED = f"""
import os, torch, rangetriton, rangetriton.kernels.tail
torch.manual_seed(0)
for module in (rangetriton, rangetriton.kernels.tail):
    assert module.__file__.startswith(os.environ["PYTHONPATH"]), module.__file__
{FIRST_USE}
"""

UNDISTURBED = f"""
import logging, os, sys, warnings, torch

def settings():
    backends, root = torch.backends, logging.root
    found = dict(
        environment=dict(os.environ), warnings=list(warnings.filters), streams=(sys.stdout, sys.stderr),
        logging=(root.level, list(root.handlers), root.manager.disable, logging.getLogger("torch").level),
        modes=(torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()),
        precision=(backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision),
        algorithms=(backends.cudnn.benchmark, backends.mkldnn.enabled),
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    for name in ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config"):
        if name in sys.modules:
            found |= {{(name, key): value for key, value in sys.modules[name].get_config_copy().items()}}
    return found

def assert_unchanged(before):
    changed = {{key: (before.get(key), now) for key, now in settings().items() if before.get(key) != now}}
    assert not changed, changed

before, modules = settings(), set(sys.modules)
import rangetriton
assert set(sys.modules) - modules == {{"rangetriton", "lazy_loader"}}, set(sys.modules) - modules
assert_unchanged(before)

# PyTorch's compiler sets warning filters and variables of its own when it is imported.
import torch._dynamo, torch._inductor.config, torch._functorch.config, torch.export._trace
torch.manual_seed(0)
before, modules = settings(), set(sys.modules)
{FIRST_USE}
rangetriton.compile(model, protected.bounds), rangetriton.export
assert_unchanged(before)
heavy = "jinja2 matplotlib onnx onnxruntime onnxscript PIL pyarrow pydantic rich scipy skimage timm"
heavy += " torchvision transformers typer"
imported = (set(sys.modules) - modules) & set(heavy.split())
assert not imported, imported
"""


def python(*arguments, cwd, **environment):
    """With -P, as build tools run: the folder kernels/ must not shadow the Hugging Face package."""
    subprocess.run(
        [sys.executable, "-P", *map(str, arguments)], cwd=cwd, env=os.environ | environment, check=True
    )


def source_files():
    """What an installation must hold, by its installed name."""
    folders = {"rangetriton": ROOT / "rangetriton", "rangetriton/kernels": ROOT / "kernels"}
    return {
        f"{package}/{file.relative_to(folder).as_posix()}"
        for package, folder in folders.items()
        for file in folder.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, so that building leaves nothing in the real one."""
    pytest.importorskip("setuptools", minversion="70.1", reason="older versions cannot build a wheel alone")
    copy = tmp_path_factory.mktemp("source")
    for name in ("rangetriton", "kernels"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source distribution, so it shows what that holds too."""
    out = tmp_path_factory.mktemp("dist")
    build = f"from setuptools import build_meta; build_meta.build_{{}}({str(out)!r})"
    python("-c", build.format("sdist"), cwd=source)
    (sdist,) = out.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(out, filter="data")
    python("-c", build.format("wheel"), cwd=out / sdist.name.removesuffix(".tar.gz"))
    return next(out.glob("*.whl"))


def test_the_package_list_matches_the_folders():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {name.rpartition("/")[0].replace("/", ".") for name in source_files() if name.endswith(".py")}
    assert sorted(listed) == sorted(folders)


def test_the_wheel_holds_every_file_and_no_top_level_kernels(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == source_files()
    assert {"rangetriton/kernels/tail.py", "rangetriton/report/templates/report.html"} <= names


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(request, source, tmp_path, origin):
    requirement = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{source.as_uri()}"
    target = tmp_path / "target"
    options = ["-q", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target]
    python("-m", "pip", "--disable-pip-version-check", "install", *options, requirement, cwd=tmp_path)
    assert not (target / "kernels").exists() and (target / "bin" / "rangetriton").exists()
    assert all((target / name).is_file() for name in source_files())
    python("-c", INSTALLED, cwd=tmp_path, PYTHONPATH=str(target))


def test_import_and_first_use_change_no_setting_and_load_no_heavy_library(tmp_path):
    python("-c", UNDISTURBED, cwd=tmp_path, PYTHONPATH=str(ROOT))
