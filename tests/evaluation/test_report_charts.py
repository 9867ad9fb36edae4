import pytest

from attnseg.reports.evaluation import _make_chart


@pytest.mark.parametrize(
    ("values", "y_labels", "y_coordinates"),
    [
        ([2.0, 0.5], "0 0.5 1 1.5 2", [1, 0.25]),
        ([0.0, 0.0], "0 0.2 0.4 0.6 0.8 1", [0, 0]),
        ([-1.0, -2.0], "-2 -1.5 -1 -0.5 0", [0.5, 0]),
        ([1.0, -2.5], "-3 -2 -1 0 1", [1, 0.125]),
    ],
)
def test_y_axis_spans_zero_and_all_values(values, y_labels, y_coordinates):
    chart = _make_chart("Loss", dict(enumerate(values, 1)))
    assert list(chart.y_ticks) == y_labels.split()
    assert [y for _, y in chart.points] == pytest.approx(y_coordinates)
