import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from rangetriton.kernels import choices

ANSWERS = ("small", "smaller")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RANGETRITON_CACHE", str(tmp_path))
    return tmp_path


def test_each_question_is_measured_once():
    assert choices.decide("a", ANSWERS, lambda: "small") == "small"
    assert choices.decide("b", ANSWERS, lambda: "smaller") == "smaller"
    assert choices.decide("a", ANSWERS, pytest.fail) == "small"


def test_another_process_finds_the_answer():
    choices.decide("a", ANSWERS, lambda: "smaller")
    code = f"from rangetriton.kernels import choices; print(choices.recall('a', {ANSWERS}))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "smaller\n"


def test_simultaneous_askers_share_one_measurement():
    measured = []

    def measure():
        measured.append(time.sleep(0.1))
        return ANSWERS[len(measured) % 2]

    with ThreadPoolExecutor(4) as threads:
        answers = set(threads.map(lambda _: choices.decide("a", ANSWERS, measure), range(4)))
    assert len(measured) == len(answers) == 1


def test_other_software_is_measured_again(monkeypatch):
    choices.decide("a", ANSWERS, lambda: "small")
    monkeypatch.setattr(choices, "_software", lambda: "newer")
    assert choices.recall("a", ANSWERS) is None


@pytest.mark.parametrize("damage", [b"", b"sma", b"\xff\xfe\x00"])
def test_a_damaged_file_is_replaced(folder, damage):
    choices.decide("a", ANSWERS, lambda: "small")
    for file in (folder / "layers").iterdir():
        file.write_bytes(damage)
    assert choices.decide("a", ANSWERS, lambda: "smaller") == "smaller"
    assert choices.recall("a", ANSWERS) == "smaller"


def test_a_folder_that_cannot_be_written_costs_only_the_measurement(folder):
    (folder / "layers").touch()  # permissions would not stop root
    assert choices.decide("a", ANSWERS, lambda: "small") == "small"
    assert choices.recall("a", ANSWERS) is None


def test_a_file_system_without_locks_still_stores_the_answer(monkeypatch):
    monkeypatch.setattr(choices, "FileLock", mock.Mock(side_effect=NotImplementedError))
    assert choices.decide("a", ANSWERS, lambda: "small") == choices.recall("a", ANSWERS) == "small"


def test_a_failed_measurement_stores_nothing_and_frees_the_lock():
    with pytest.raises(ZeroDivisionError):
        choices.decide("a", ANSWERS, lambda: 1 / 0)
    assert choices.decide("a", ANSWERS, lambda: "small") == "small"
