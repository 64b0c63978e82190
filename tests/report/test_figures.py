import matplotlib
import pytest

from rangetriton.errors import RangetritonError
from rangetriton.report import figures
from tests.report.conftest import LAYER_NAME
from tests.report.evaluations import with_counts


def test_a_rate_is_a_dot_and_no_event_is_an_upper_limit():
    evaluation = with_counts({"monitor": 60, "clipper": 0}, trials=1000)
    dot, arrowhead, required = figures.sdc_by_rule(evaluation).axes[0].lines
    assert (dot.get_marker(), *dot.get_xdata()) == ("o", 0.06)
    assert (arrowhead.get_marker(), *arrowhead.get_xdata()) == ("<", pytest.approx(1 - 0.025 ** (1 / 1000)))
    assert required.get_xdata()[0] == 0.01


def test_names_stay_text_and_no_global_setting_changes(run, tmp_path):
    before = dict(matplotlib.rcParams)
    figure = figures.sdc_by_layer(run.evaluation)
    figure.savefig(tmp_path / "layers.pdf")  # as mathtext, the layer's name is an error
    assert figure.axes[0].get_xticklabels()[0].get_text() == LAYER_NAME
    assert r"&lt;i&gt;$\first$" in figure._repr_svg_()
    assert dict(matplotlib.rcParams) == before


def test_red_marks_exactly_the_values_out_of_bounds(run):
    example = run.evaluation.example
    panels = {panel.get_title(): panel for panel in figures.feature_maps(run.evaluation).axes}
    red = {title: panel.images[1].get_array().count() for title, panel in panels.items()}
    assert red.pop("Unprotected") == (example.rules["monitor"].map.values > run.bounds[example.site][1]).sum()
    assert red == dict.fromkeys(["Healthy", "Ranger", "Clipper", "Backflip", "FmapRescale", "FmapAvg"], 0)


@pytest.mark.parametrize("draw", [figures.feature_maps, figures.weight_bits, figures.sdc_by_bit])
def test_a_figure_without_its_evidence_says_so(run, draw):
    bare = {"example": None, "weight_bits": [], "campaigns": run.evaluation.campaigns[2:]}
    with pytest.raises(RangetritonError):
        draw(run.evaluation.model_copy(update=bare))
