import importlib.util
import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import labkit
from labkit.bench import command
from labkit.bench.command import main
from labkit.bench.contest import LABKIT, Contest, Setup
from labkit.bench.groups import ContestGroup
from labkit.bench.ragged_contests import against_pair_list
from labkit.bench.results import load_run
from labkit.bench.running import ResultsDiffer, agreeing, run_contest
from labkit.bench.tables import contest_table, summary
from labkit.widgets.figures import png_of
from labkit.workloads import molecules
from labkit.workloads.encoders import encoder_parameters

CPU = torch.device("cpu")

# Format 1 as released. Every later labkit must open this.
SAVED_V1 = {
    "format": "labkit-bench",
    "version": 1,
    "label": "_room $4$ <b>",
    "date": "2026-12-25",
    "hardware": {"device": "an example", "bytes_per_second": 1e9, "system": "Linux x86_64"},
    "versions": {"python": "3.11.7"},
    "contests": [
        {
            "group": "launch",
            "name": r"made-up $\work",
            "items": 10,
            "unit": "rows",
            "variants": [
                {
                    "name": name,
                    "seconds": seconds,
                    "quartiles": [seconds] * 2,
                    "peak_bytes": 0,
                    "bandwidth_share": None,
                }
                for name, seconds in [("labkit", 0.5), ("eager", 2.0), ("simulator", 9.0)]
            ],
            "failures": {},
        }
    ],
}


def saved(tmp_path, content, encoding="utf-8"):
    path = tmp_path / "run.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return path


@pytest.mark.slow
def test_a_quick_run_prints_tables_and_saves_them(tmp_path, capsys, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    path = tmp_path / "a.json"
    assert main(["piecewise", "--quick", "--device", "cpu", "--label", "mine", "--output", str(path)]) == 0
    run = load_run(path)
    (contest,) = run["contests"]
    assert (run["label"], contest["group"], len(contest["variants"])) == ("mine", "piecewise", 2)
    assert contest_table(contest) in capsys.readouterr().out
    races = [{"variants": [{"seconds": 1}, {"name": "eager", "seconds": seconds}]} for seconds in (4, 16)]
    assert summary(races) == "Against eager: a geometric mean of 8.00x, from 4.00x to 16.00x."


@pytest.fixture
def jax(request):
    """The JAX peers, or None. They are not timed here, so XLA need not optimise them."""
    if not importlib.util.find_spec("jax"):
        return None
    set_quick = partial(importlib.import_module("jax").config.update, "jax_disable_most_optimizations")
    set_quick(True)
    request.addfinalizer(partial(set_quick, False))
    return importlib.import_module("labkit.bench.jax_peers")


@pytest.mark.slow
@pytest.mark.parametrize(
    "group", [name for name, group in command.GROUPS.items() if group.contests and not group.gpu_only]
)
def test_every_baseline_computes_what_labkit_does(group, jax, monkeypatch):
    def small_parameters(grids, channels, size):  # The grids shrink with the points.
        return encoder_parameters(grids, channels, max(4, size // 5) if isinstance(size, int) else size)

    monkeypatch.setattr("labkit.bench.encoder_contests.encoder_parameters", small_parameters)
    torch.manual_seed(0)
    for contests in command.GROUPS[group].contests:
        for contest in contests(Setup(CPU, shrink=128, compile=False, jax=jax)):
            names, failures = agreeing(contest)
            assert len(names) > 1 and not failures, contest.name


def test_a_gpus_kernel_time_is_shown_apart_from_host_time():
    result = run_contest(Contest("work", 1, "calls").add(LABKIT, torch.ones, 3), CPU, 0)
    assert "host" not in contest_table(result)
    result["variants"][0] |= {"kernel_seconds": 2e-6, "host_seconds": 5e-5}
    assert "kernels 2 us, host 50 us" in contest_table(result)


def test_results_are_compared_before_timing():
    contest = Contest("work", 1, "calls").add(LABKIT, torch.ones, 3).add("broken", lambda: 1 / 0)
    assert run_contest(contest, CPU, 0)["failures"]["broken"].startswith(
        "ZeroDivisionError: division by zero"
    )
    with pytest.raises(ResultsDiffer, match="other differs"):
        run_contest(contest.add("other", torch.zeros, 3), CPU, 0)
    few = Contest("work", 1, "calls", outliers=0.02).add(LABKIT, torch.ones, 100)
    assert agreeing(few.add("one differs", lambda: torch.arange(100.0).clamp(max=1)))[0][-1] == "one differs"
    with pytest.raises(ResultsDiffer, match="five differ"):
        agreeing(few.add("five differ", lambda: (torch.arange(100.0) / 5).clamp(max=1)))


@pytest.mark.parametrize(
    ("arguments", "message"), [(["nothing"], "no group 'nothing'"), ([], "cannot create")]
)
def test_bad_arguments_overwrite_nothing(tmp_path, capsys, arguments, message):
    path = saved(tmp_path, "mine")
    with pytest.raises(SystemExit):
        main([*arguments, "--output", str(path)])
    assert message in capsys.readouterr().err and path.read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_runs_are_overlaid_under_their_labels(tmp_path, encoding):
    path = saved(tmp_path, SAVED_V1, encoding)
    other = tmp_path / "other.json"
    other.write_text(json.dumps(SAVED_V1 | {"label": "laptop"}))
    figure = labkit.plot_benchmarks(path, str(other)).figure()
    assert [bar.get_width() for bar in figure.axes[0].patches] == [20, 5, 20, 5]
    assert [text.get_text() for text in figure.legends[0].texts] == [r" _room \$4\$ <b>", " laptop"]
    assert png_of(figure)


@pytest.mark.parametrize(
    ("names", "endings"),
    [
        (["before.json", "after.json"], ["(before.json)", "(after.json)"]),
        (["a/run.json", "b/run.json"], ["(a/run.json)", "(b/run.json)"]),
        (["run.json", "run.json"], ["(run.json) #1", "(run.json) #2"]),
    ],
)
def test_runs_with_one_label_are_told_apart_by_file(tmp_path, names, endings):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(SAVED_V1 | {"label": "laptop"}))
    legend = labkit.plot_benchmarks(*(tmp_path / name for name in names)).figure().legends[0]
    assert [text.get_text() for text in legend.texts] == [f" laptop {Path(each)}" for each in endings]


@pytest.mark.slow
def test_a_quick_run_pairs_with_a_full_one_and_a_contest_is_chosen_by_name(tmp_path):
    def run(label, sizes):
        names = ["encode, G=8, 64^3, {:,} points", "encode, G=16, 64^3, {:,} points", "sum of ({}, 16)"]
        names += [names[0], "alone, {:,} rows"]
        contests = [
            SAVED_V1["contests"][0] | {"name": name.format(size), "items": size}
            for name, size in zip(names, sizes, strict=False)
        ]
        (tmp_path / label).write_text(json.dumps(SAVED_V1 | {"label": label, "contests": contests}))
        return tmp_path / label

    def legend(contest):
        return [
            text.get_text()
            for text in labkit.plot_benchmarks(*paths, contest=contest).figure().legends[0].texts
        ]

    paths = run("full", [32768, 65536, 3200, 1024, 1]), run("quick", [1024, 2048, 100, 32])
    assert legend("G=8") == [" full: 32,768 rows", " quick: 1,024 rows"]
    assert legend("#2") == [" full: 1,024 rows", " quick: 32 rows"]
    assert legend("sum") == [" full: 3,200 rows", " quick: 100 rows"]
    assert legend("alone") == [" full", " quick: not in this run"]
    with pytest.raises(ValueError, match="encode, G=16, 64.3, N points"):
        legend("decode")


def test_the_file_is_always_whole_and_a_missing_package_skips_its_contests(tmp_path, monkeypatch, capsys):
    found = []

    def contests(setup):
        for name in "ab":
            found.append([contest["name"] for contest in load_run(tmp_path / "run.json")["contests"]])
            yield Contest(name, 1, "calls").add(LABKIT, torch.ones, 3)

    monkeypatch.setitem(command.GROUPS, "tiny", ContestGroup([against_pair_list, contests]))
    monkeypatch.setitem(sys.modules, "ase.cluster", None)
    monkeypatch.setattr(molecules, "_icosahedron", molecules._icosahedron.__wrapped__)
    monkeypatch.setattr(command, "memory_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert main(["tiny", "--quick", "--output", str(tmp_path / "run.json")]) == 0
    assert found == [[], ["a"]] and [path.name for path in tmp_path.iterdir()] == ["run.json"]
    assert "Part of tiny is skipped: import of ase.cluster" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not JSON"),
        ([], "not a saved run"),
        (SAVED_V1 | {"version": 2}, "Upgrade labkit"),
        (SAVED_V1 | {"contests": [{"name": "x"}]}, "damaged"),
        (SAVED_V1 | {"contests": []}, "no finished contest"),
        (" " * 2**23, "at most"),
    ],
    ids=range(6),
)
def test_bad_files_are_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        labkit.plot_benchmarks(saved(tmp_path, content))
