import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import SwinTransformer

import rangetriton as rt
from tests.models import SmallResNet, lambda_module

IMAGES = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def conv(inputs=3, outputs=3):
    return nn.Conv2d(inputs, outputs, 1)


def sites(model, x=IMAGES, **options):
    """The sites' names, once the protected model is seen to give the original's answer."""
    bounds = rt.calibrate(model, [x], **options)
    result, status = rt.protect(model, bounds).checked(x.clone())
    torch.testing.assert_close(result, model(x.clone()))
    assert not status.flagged.any()
    return list(bounds)


def test_a_resnets_sites():
    paper = ["relu", "maxpool", "layer1.0.relu", "layer1.0.relu#2", "avgpool", "reshape"]
    assert sites(SmallResNet(), sites="paper") == paper
    assert sites(SmallResNet()) == [*paper, "fc"]


@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.float32), (5, torch.bfloat16), (2, torch.float64)])
def test_names_do_not_depend_on_batch_or_dtype(batch, dtype):
    model = SmallResNet()
    assert sites(model, IMAGES) == sites(model.to(dtype), torch.randn(batch, 3, 12, 12, dtype=dtype))


def test_a_site_per_call_in_execution_order():
    def forward(self, x):
        x = self.act(self.first(x))
        x = self.act(self.second(x))
        x = F.relu(self.first(x))
        return self.act(self.second(x).relu_())

    model = lambda_module(forward, act=nn.ReLU(), second=conv(), first=conv())
    assert sites(model) == ["act", "act#2", "relu", "relu#2", "act#3"]


@pytest.mark.parametrize("activation", [nn.Sigmoid(), nn.Hardsigmoid(), nn.Tanh(), nn.ReLU6()])
def test_a_saturating_activation_is_checked_on_its_input(activation):
    model = nn.Sequential(conv(), activation)
    bounds, inner = rt.calibrate(model, IMAGES, margin=1), model[0](IMAGES)
    assert dict(bounds) == {"1": (inner.min().item(), inner.max().item())}
    assert rt.calibrate(model, IMAGES, margin=1, sites="paper")["1"][1] == model(IMAGES).max().item()


def test_a_linear_bottleneck_ends_in_a_site():
    model = lambda_module(
        lambda self, x: self.norm(self.project(x)) + x, project=conv(), norm=nn.BatchNorm2d(3)
    )
    assert sites(model) == ["add"]


def test_preprocessing_and_parameters_have_no_site():
    def forward(self, x):
        return self.conv(torch.cat([x, x], 2).relu()) * self.conv.bias.sigmoid().reshape(3, 1, 1)

    assert sites(lambda_module(forward, conv=conv())) == ["mul"]


@pytest.mark.parametrize("fused", [False, True])
def test_an_attention_mask_has_no_site_and_raises_no_alarm(fused):
    def forward(self, x):
        q = self.qkv(x)
        mask = torch.zeros(x.shape[0], 5, 5).masked_fill(x[:, None, :, 0] > 1, -torch.inf)
        if fused:
            return F.scaled_dot_product_attention(q, q, q, (mask + self.bias(x)).reshape(-1, 5, 5))
        return (q @ q.mT + mask).reshape(-1, 5).softmax(-1).reshape(-1, 5, 5) @ q

    model = lambda_module(forward, qkv=nn.Linear(4, 4), bias=nn.Linear(4, 5))
    x = torch.randn(3, 5, 4).clamp(max=0.5)
    x[:, 1, 0] = 2
    assert sites(model, x) == (["qkv", "bias"] if fused else ["qkv", "reshape"])


def test_a_deep_residual_stream_before_a_softmax_keeps_its_sites():
    def forward(self, x):
        x = self.a(x)
        x = x + self.b(x)
        return (x + self.c(x)).softmax(-1)

    model = lambda_module(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 8))
    assert len(sites(model)) == 3


class Snake(nn.Module):
    def forward(self, x):
        return x + torch.sin(x) ** 2


def test_an_unknown_activation_is_listed_and_can_be_named():
    model = nn.Sequential(conv(), Snake(), conv())
    assert (
        "1: no site follows its unknown activation (sin"
        in rt.protect(model, rt.calibrate(model, IMAGES)).explain()
    )
    assert sites(model, include="1") == ["0", "1", "2"]
    assert "unknown" not in rt.protect(model, rt.calibrate(model, IMAGES, include="1")).explain()


def test_excluded_sites_are_listed():
    model = SmallResNet()
    bounds = rt.calibrate(model, IMAGES, exclude=["layer1", "max*"])
    assert list(bounds) == ["relu", "avgpool", "reshape", "fc"]
    assert "layer1.0.relu#2: excluded by 'layer1'" in rt.protect(model, bounds).explain()


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_pattern_must_match(option):
    with pytest.raises(rt.RangetritonError, match=r"'layer9'.*layer1"):
        rt.calibrate(SmallResNet(), IMAGES, **{option: "layer9"})


def test_a_model_without_sites_is_an_error():
    with pytest.raises(rt.RangetritonError, match="no site"):
        rt.calibrate(nn.Sequential(nn.Softmax(1)), IMAGES)


def test_mutation_through_an_alias_is_kept():
    def forward(self, x):
        y = self.conv(x)
        corner = y[:, :, :2]
        y.relu_()
        corner += 1
        return self.conv(self.norm(y))

    assert len(sites(lambda_module(forward, conv=conv(), norm=nn.BatchNorm2d(3)))) == 2


def test_shifted_windows_have_the_same_sites_at_any_batch_size():
    model = SwinTransformer([2, 2], 8, [2], [2], [2, 2], num_classes=5).eval()
    protected = rt.protect(model, rt.calibrate(model, IMAGES))
    torch.testing.assert_close(protected(IMAGES[:1]), model(IMAGES[:1]))
    assert "sample axis unknown" not in protected.explain()


def test_a_recurrent_layer_is_listed_and_has_sites_after_it():
    model = lambda_module(lambda self, x: self.rnn(x)[0].relu(), rnn=nn.LSTM(4, 4, batch_first=True))
    bounds = rt.calibrate(model, torch.randn(3, 5, 4))
    assert list(bounds) == ["relu"]
    assert "rnn: no site is inside its lstm" in rt.protect(model, bounds).explain()


def test_a_weight_outside_the_state_dict_is_listed():
    model = lambda_module(lambda self, x: self.hidden[0](x), hidden=[conv()])
    assert "flips and scrub() cannot reach" in rt.protect(model, rt.calibrate(model, IMAGES)).explain()


def test_a_loss_that_only_views_the_logits_needs_no_bounds():
    def forward(self, x, labels=None):
        y = self.fc(x)
        return y if labels is None else (F.cross_entropy(y.view(-1, 4), labels.view(-1)), y)

    model, x, labels = (
        lambda_module(forward, fc=nn.Linear(4, 4)),
        torch.randn(3, 2, 4),
        torch.randint(4, (3, 2)),
    )
    protected = rt.protect(model, rt.calibrate(model, [{"x": x, "labels": labels}]))
    torch.testing.assert_close(protected(x, labels=labels), model(x, labels))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, weight: torch.tensordot(x, weight, ([1], [1])),
        lambda x, weight: (x[:, None] * weight).sum(-1),
        torch.inner,
        torch.cdist,
    ],
    ids=["tensordot", "multiply and sum", "inner", "cdist"],
)
def test_a_layer_written_as_another_product_has_a_site(product):
    weight, x = nn.Parameter(torch.full((3, 4), 0.5)), torch.randn(3, 4)
    model = lambda_module(lambda self, x: product(x, self.weight), weight=weight)
    protected = rt.protect(model, rt.calibrate(model, x))
    assert "Nothing is left unprotected" in protected.explain() and not protected.checked(x)[1].flagged.any()
    protected.weight.detach()[1, 2] *= 2.0**40
    assert protected.checked(x)[1].out_of_bounds.all()


@pytest.mark.parametrize(
    ("forward", "gap"),
    [
        (lambda self, x: self.normed(x), "normed: its weight is normalised"),
        (
            lambda self, x: self.fc(x) + self.table(torch.ones(4)),
            "table: its result does not depend on the input",
        ),
        (lambda self, x: self.norm(self.fc(x)), "norm.weight: reaches the output without passing a site"),
        (lambda self, x: self.fc(self.norm(x)).softmax(1).view(x.shape), "Nothing is left unprotected"),
    ],
)
def test_weights_whose_flips_no_site_can_see_are_listed(forward, gap):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = lambda_module(
        forward, normed=normed, fc=nn.Linear(4, 4), table=nn.Linear(4, 4), norm=nn.LayerNorm(4)
    )
    assert gap in rt.protect(model, rt.calibrate(model, torch.randn(3, 4))).explain()


def test_capture_works_under_the_new_precision_settings_and_keeps_them(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # so that the end of the test resets both
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert sites(nn.Sequential(conv(), nn.ReLU())) == ["1"]
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision) == (
        "ieee",
        "tf32",
    )


@pytest.mark.parametrize("axes", [None, 0, (0, 1)])
def test_a_weighted_sum_over_the_samples_is_no_layer(axes):
    def forward(self, x):
        return (self.fc(x) * self.gain).sum(axes)

    model = lambda_module(forward, fc=nn.Linear(4, 4), gain=nn.Parameter(torch.rand(1, 4)))
    assert sites(model, torch.randn(3, 4)) == ["mul"]
