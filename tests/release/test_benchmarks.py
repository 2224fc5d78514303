"""A run that the release saved still opens whole."""

import json
from pathlib import Path

import labkit
from labkit.bench.results import load_run

# From `labkit bench --quick` on a busy machine: it shows the format, and its times mean nothing.
SAVED = Path(__file__).with_name("bench-576c4c8.json")


def test_nothing_in_it_is_lost():
    assert load_run(SAVED) == json.loads(SAVED.read_bytes())


def test_it_is_drawn():
    (axes,) = labkit.plot_benchmarks(SAVED).figure().axes
    first = json.loads(SAVED.read_bytes())["contests"][0]
    rates = [first["items"] / variant["seconds"] for variant in first["variants"]]
    assert [bar.get_width() for bar in axes.patches] == rates
