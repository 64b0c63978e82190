from rangetriton.campaigns import Faults
from rangetriton.runtime.vault import Vault


def test_retry_cures_every_flagged_trial(experiment):
    faults = [Faults("weight", bits=[29, 30]), Faults("neuron", bits=[29, 30])]
    plain, retried = (
        experiment.run(faults, "monitor", 60, engine="eager", on_alarm=on) for on in ("continue", "retry")
    )
    for before, after in zip(plain, retried, strict=True):
        for first, row in zip(before.trials.to_pylist(), after.trials.to_pylist(), strict=True):
            assert (row["retried"], row["oob"]) == (first["flagged"], first["oob"])
            assert row["outcome"] == ("correct" if first["flagged"] else first["outcome"])
        assert before["monitor"].availability.rate < after["monitor"].availability.rate == 1


def test_the_retry_really_depends_on_the_scrub(experiment, monkeypatch):
    monkeypatch.setattr(Vault, "scrub", lambda self, tensors: [])
    (result,) = experiment.run(
        [Faults("weight", bits="msb")], "monitor", 10, engine="eager", on_alarm="retry"
    )
    assert result["monitor"].availability.count == 10 - result["monitor"].retried.count < 10
