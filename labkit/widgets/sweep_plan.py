"""A sweep's arguments, checked before anything runs, and the rule for who receives which setting."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from labkit.widgets.sliders import Sliders, listed_values

PANELS = ("throughput", "time", "memory", "launches", "error")
MEASURED = ("seconds", "quartiles", "throughput", "peak_bytes", "launches", "error", "compared_with")
# Measured on a GPU only.
SPLIT_TIMES = ("kernel_seconds", "host_seconds")
COLUMNS = ("variant", "status", "note", "device", *MEASURED, *SPLIT_TIMES)
MAX_VARIANTS, MAX_PANELS = 12, 6

Function = Callable[..., Any]
Row = dict[str, Any]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _parameters(function: Function) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # torch's built-in functions have no signature.
        return []


def names_taken(function: Any, settings: Collection[str]) -> list[str]:
    """The settings for a function of settings alone: all that it names or requires."""
    parameters = _parameters(function) if callable(function) else []
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    wanted = [p.name for p in named if p.name in settings or p.default is p.empty]
    return [*settings, *wanted] if any(p.kind is p.VAR_KEYWORD for p in parameters) else wanted


def keywords_taken(function: Function) -> list[str]:
    """The settings for a function of the inputs: its keyword-only parameters that have no default."""
    return [p.name for p in _parameters(function) if p.kind is p.KEYWORD_ONLY and p.default is p.empty]


def evaluate(value: Any, settings: Mapping[str, Any]) -> Any:
    """`value` itself, or if it is a function, its result for the settings that it names."""
    return (
        value(**{name: settings[name] for name in names_taken(value, settings)}) if callable(value) else value
    )


def with_settings(function: Function, settings: Mapping[str, Any]) -> Function:
    keywords = {name: settings[name] for name in keywords_taken(function)}
    return functools.partial(function, **keywords) if keywords else function


@dataclass
class SweepPlan:
    """The arguments of `sweep`, which documents them."""

    variants: Mapping[str, Function]
    make_inputs: Function
    over: Mapping[str, Sequence[Any]] | None
    sliders: Sliders
    title: str
    items: float | Function | None
    unit: str
    panels: Sequence[str]
    extra: Mapping[str, Function]
    reference: Function | None
    tolerance: float | Mapping[str, float] | None
    memory_budget: float | Function | None
    time_limit: float
    min_seconds: float
    may_fail: Collection[str]
    overlay: Mapping[str, Sequence[Row]]
    swept: str | None = field(init=False, default=None)
    values: list[Any] = field(init=False, default_factory=lambda: [None])

    def __post_init__(self) -> None:
        self._check_functions()
        self._read_axis()
        self._check_settings()
        self._check_numbers()
        self._check_picture()
        # Later changes to the caller's dict must not reach a sweep that is still running.
        self.variants = dict(self.variants)
        if self.items is None and self.inputs_grow and all(isinstance(v, int) and v > 0 for v in self.values):
            self.items = lambda **settings: settings[self.swept]
        self.unit = self.unit or ("calls" if self.items is None else "items")

    @property
    def setting_names(self) -> list[str]:
        return [*([self.swept] if self.swept else []), *self.sliders.options]

    @property
    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    @property
    def inputs_grow(self) -> bool:
        """Whether the swept value is a number that shapes the inputs, as a batch size does."""
        return self.is_numeric and self.swept in names_taken(self.make_inputs, self.setting_names)

    def tolerance_of(self, name: str) -> float | None:
        return self.tolerance.get(name) if isinstance(self.tolerance, Mapping) else self.tolerance

    def _check_functions(self) -> None:
        for argument, functions in (("variants", self.variants), ("extra", self.extra)):
            if not isinstance(functions, Mapping) or not all(isinstance(name, str) for name in functions):
                raise TypeError(
                    f"{argument} must be a dict of names and functions, but got {functions!r:.60}."
                )
        if not 1 <= len(self.variants) <= MAX_VARIANTS:
            raise ValueError(
                f"variants must hold 1 to {MAX_VARIANTS} functions, but has {len(self.variants)}."
            )
        for argument, function in {"make_inputs": self.make_inputs, **self._functions_of_inputs()}.items():
            if not callable(function):
                raise TypeError(
                    f"{argument} must be a function, but got {type(function).__name__}. Pass f, not f(x)."
                )
        if isinstance(self.may_fail, str):
            self.may_fail = [self.may_fail]
        tolerances = self.tolerance if isinstance(self.tolerance, Mapping) else ()
        for argument, names in (("may_fail", self.may_fail), ("tolerance", tolerances)):
            if unknown := [name for name in names if name not in self.variants]:
                raise ValueError(
                    f"{argument} names {unknown[0]!r}, but the variants are {list(self.variants)}."
                )

    def _functions_of_inputs(self) -> dict[str, Function]:
        return {
            **{f"variants[{name!r}]": function for name, function in self.variants.items()},
            **{f"extra[{name!r}]": function for name, function in self.extra.items()},
            **({} if self.reference is None else {"reference": self.reference}),
        }

    def _read_axis(self) -> None:
        if self.over is None:
            return
        if not isinstance(self.over, Mapping) or [isinstance(name, str) for name in self.over] != [True]:
            raise ValueError(
                f"over must name one setting, such as {{'batch': [1, 4, 16]}}, but got {self.over!r:.60}. "
                "Put other settings in sliders."
            )
        [(self.swept, values)] = self.over.items()
        self.values = listed_values(f"over[{self.swept!r}]", values)
        if self.is_numeric:
            if not all(map(math.isfinite, self.values)):
                raise ValueError(
                    f"over[{self.swept!r}] must hold finite numbers, but got {self.values!r:.60}."
                )
            # Small sizes first: they predict whether the large ones fit.
            self.values.sort()

    def _check_settings(self) -> None:
        names = self.setting_names
        columns = [*COLUMNS, *names, *self.extra]
        if twice := [name for name in columns if columns.count(name) > 1]:
            raise ValueError(
                f"The name {twice[0]!r} is used twice among over, sliders, extra and the columns of the "
                f"results {COLUMNS}. Choose another."
            )
        wants = {argument: keywords_taken(each) for argument, each in self._functions_of_inputs().items()}
        for argument in ("make_inputs", "items", "memory_budget"):
            wants[argument] = names_taken(getattr(self, argument), names)
        for argument, wanted in wants.items():
            if unknown := [name for name in wanted if name not in names]:
                raise TypeError(
                    f"{argument} needs {unknown[0]!r}, but over and sliders give only {names}. "
                    "Settings are passed by name."
                )
        if unused := [name for name in names if not any(name in wanted for wanted in wants.values())]:
            raise TypeError(
                f"Nothing receives the setting {unused[0]!r}. Make it a parameter of make_inputs, or a "
                f"keyword-only parameter of a variant: def variant(x, *, {unused[0]})."
            )
        if self.swept in names_taken(self.memory_budget, self.sliders.options):
            raise TypeError(
                f"memory_budget is one level line, so it may follow sliders but not {self.swept!r}."
            )

    def _check_numbers(self) -> None:
        if not is_number(self.time_limit) or not self.time_limit > 0:
            raise ValueError(f"time_limit must be seconds above 0, or math.inf, but got {self.time_limit!r}.")
        numbers = [("min_seconds", self.min_seconds)]
        numbers += [
            ("tolerance", value) for value in map(self.tolerance_of, self.variants) if value is not None
        ]
        optional = {"items": self.items, "memory_budget": self.memory_budget}
        numbers += [
            (name, value) for name, value in optional.items() if value is not None and not callable(value)
        ]
        for argument, value in numbers:
            if not is_number(value) or not value >= 0 or (value == math.inf and argument != "tolerance"):
                raise ValueError(f"{argument} must be a finite number of 0 or more, but got {value!r}.")

    def _check_picture(self) -> None:
        self.panels = [self.panels] if isinstance(self.panels, str) else list(self.panels)
        if any(panel not in PANELS for panel in self.panels):
            raise ValueError(f"panels must be chosen from {PANELS}, but got {self.panels}.")
        if not 1 <= (count := len(self.panels) + len(self.extra)) <= MAX_PANELS:
            raise ValueError(f"panels and extra must give 1 to {MAX_PANELS} panels, but give {count}.")
        if not isinstance(self.overlay, Mapping) or not all(
            isinstance(row, Mapping) and "variant" in row for rows in self.overlay.values() for row in rows
        ):
            raise TypeError(
                "overlay must map a label to the results of an earlier sweep, such as {'GPU': rows}, "
                f"but got {self.overlay!r:.60}."
            )
