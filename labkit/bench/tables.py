"""A benchmark run as text."""

import statistics

from labkit.bench.results import JsonObject
from labkit.measuring import format_bytes, format_seconds

_ROW = "  {:<22}{:>10}{:>9}{:>11}{:>13}{:>11}{:>12}"

LEGEND = (
    "spread: between quartiles. ratio: this time over labkit's. peak: memory above the starting level.\n"
    "bandwidth: the least traffic that the work needs as a share of a measured copy (caches can pass 100%).\n"
    "arithmetic: the formula's operations, as a share of a measured matrix product's. The larger share binds."
)


def heading(run: JsonObject) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    bandwidth = format_bytes(run["hardware"]["bytes_per_second"])
    columns = _ROW.format("", "median", "spread", "ratio", "peak", "bandwidth", "arithmetic")
    limits = (
        f"a copy moves {bandwidth}/s, a product does {run['hardware']['flops_per_second'] / 1e9:,.0f} GFLOP/s"
    )
    return f"{run['hardware']['device']}; {limits}\n{versions}\n{LEGEND}\n\n{columns}"


def _time(seconds: float) -> str:
    return format_seconds(seconds).replace("µ", "u")


def contest_table(contest: JsonObject) -> str:
    lines = [contest["name"]]
    own = contest["variants"][0]["seconds"]
    for variant in contest["variants"]:
        low, high = variant["quartiles"]
        ratio, peak = variant["seconds"] / own, variant["peak_bytes"]
        shares = variant["bandwidth_share"], variant.get("arithmetic_share")
        cells = [
            variant["name"],
            _time(variant["seconds"]),
            f"{(high - low) / variant['seconds']:.0%}",
            f"{ratio:,.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x",
            "not seen" if peak is None else format_bytes(peak),
            *("" if share is None else f"{share:.1%}" for share in shares),
        ]
        lines.append(_ROW.format(*cells).rstrip())
        split = {"kernels": variant["kernel_seconds"], "host": variant["host_seconds"]}
        if parts := [f"{name} {_time(seconds)}" for name, seconds in split.items() if seconds is not None]:
            lines.append(f"    {', '.join(parts)}")
    lines += [f"  {name} did not run: {error}" for name, error in contest["failures"].items()]
    return "\n".join(lines)


def summary(contests: list[JsonObject]) -> str:
    """The ratios of each contest's first baseline, taken together."""
    pairs = [contest["variants"][:2] for contest in contests if len(contest["variants"]) > 1]
    if not (ratios := [baseline["seconds"] / own["seconds"] for own, baseline in pairs]):
        return "No baseline ran."
    mean, name = statistics.geometric_mean(ratios), pairs[0][1]["name"]
    return f"Against {name}: a geometric mean of {mean:.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x."
