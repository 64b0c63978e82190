import json

import numpy as np
import pytest
import torch
from torch import nn

import rangetriton as rt
from tests.exporting.cases import FLIP, assert_same, images, mixed_batch, onnx_session, protected, run_onnx
from tests.models import lambda_module

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")


@pytest.mark.parametrize("rule", rt.RULES)
def test_every_rule_with_a_weight_flipped_in_the_file(tmp_path, rule):
    # Without spoiling, the outputs show what the rule made of NaN and Inf.
    module = protected(rule, per_channel=rule in ("ranger", "fmap_avg"), on_non_finite="repair")
    path = rt.export(module, tmp_path / "model.onnx", images())
    status = assert_same(run_onnx(path, mixed_batch()), module, mixed_batch())
    assert status.out_of_bounds.tolist() == [False, True, True, True, False]
    assert status.non_finite.tolist() == [False, False, True, True, False]

    model = onnx.load(path)
    (stored,) = (x for x in model.graph.initializer if x.name == "second.weight")
    weight = onnx.numpy_helper.to_array(stored).copy()
    weight.view(np.int32)[FLIP.index] ^= 1 << FLIP.bit
    stored.CopyFrom(onnx.numpy_helper.from_array(weight, stored.name))
    module.corrupt(FLIP)
    for x in (images(1), images(7)):
        assert assert_same(run_onnx(model.SerializeToString(), x), module, x).out_of_bounds.all()


def test_corrupted_float16_module(tmp_path):
    module, x = protected().half(), mixed_batch().half()
    module.corrupt(rt.Flip("weight", FLIP.layer, FLIP.index, bit=14))
    path = rt.export(module, tmp_path / "model.onnx", images().half())
    result, status = run_onnx(path, x)
    assert result[2:4].isnan().all() and status["out_of_bounds"].all()
    assert_same((result, status), module, x, tolerance=4e-3)


def test_float16_overflow_is_non_finite(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.ReLU()).eval().half()
    nn.init.constant_(model[0].weight, 700)
    x = torch.ones(2, 1, 2, 2).half()
    module = rt.protect(model, rt.calibrate(model, x))
    path = rt.export(module, tmp_path / "model.onnx", x)
    x = torch.tensor([1, 90, 100, -100]).reshape(4, 1, 1, 1).repeat(1, 1, 2, 2).half()
    assert assert_same(run_onnx(path, x), module, x).non_finite.tolist() == [False, False, True, True]


def test_names_operators_and_description(tmp_path, capfd):
    def forward(self, tokens, *, extra):
        logits = self.head(self.embedding(tokens).mean(1) + extra["shift"])
        return {"logits": logits, "label": logits.argmax(1)}

    model = lambda_module(forward, embedding=nn.Embedding(9, 6), head=nn.Linear(6, 3))
    tokens, extra = torch.randint(9, (8, 5)), {"shift": torch.randn(8, 6)}
    module = rt.protect(model, rt.calibrate(model, [{"tokens": tokens, "extra": extra}]))
    path = rt.export(module, tmp_path / "model.onnx", tokens, extra=extra)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    onnx.checker.check_model(path, full_check=True)
    stored = onnx.load(path)
    assert not stored.functions and {node.domain for node in stored.graph.node} == {""}
    assert __file__.encode() not in path.read_bytes()
    session = onnx_session(path)
    assert "W:onnxruntime" not in capfd.readouterr().err
    inputs = {x.name: x.shape for x in session.get_inputs()}
    assert inputs == {"tokens": ["batch", 5], "extra.shift": ["batch", 6]}
    assert [x.name for x in session.get_outputs()] == ["logits", "label", *rt.Status._fields]
    assert json.loads(session.get_modelmeta().custom_metadata_map["rangetriton"])["sites"] == module.sites
    feed = {"tokens": tokens[:1].numpy(), "extra.shift": np.full((1, 6), np.nan, np.float32)}
    logits, label, _, non_finite, _ = session.run(None, feed)
    assert np.isnan(logits).all() and label.tolist() == [-1] and non_finite.tolist() == [True]


def test_bfloat16_is_refused(tmp_path):
    with pytest.raises(rt.RangetritonError, match="cannot run bfloat16"):
        rt.export(protected().bfloat16(), tmp_path / "model.onnx", images().bfloat16())
