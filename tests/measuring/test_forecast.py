import pytest

from labkit.measuring.forecast import Forecast, extrapolate


@pytest.mark.parametrize(
    "cost", [lambda n: 5, lambda n: 3 * n, lambda n: 900 + n, lambda n: n**2, lambda n: n**3]
)
def test_common_growth_is_predicted_exactly(cost):
    assert extrapolate([(n, cost(n)) for n in (1, 4, 16)], 64) == pytest.approx(cost(64))


def test_little_to_go_on():
    assert extrapolate([(2, 10)], 8) == 40
    assert extrapolate([(0, 10)], 8) == 10
    assert extrapolate([(0, 0), (1, 10)], 3) == 30
    assert extrapolate([(1, 50), (2, 10)], 4) == 10


def test_the_nearest_earlier_run_predicts_a_first_point():
    forecast = Forecast("batch", sizes=["points"])
    assert forecast.predict({"batch": 1, "points": 10}) == 0
    for points, cost in ((10, 500), (100, 1000)):
        forecast.record({"batch": 1, "points": points}, cost)
        forecast.start_run()
    assert forecast.predict({"batch": 1, "points": 400}) == 4000
    assert forecast.predict({"batch": 1, "points": 10}) == 500
