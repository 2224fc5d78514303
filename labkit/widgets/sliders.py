"""Settings that take one of a few listed values."""

from collections.abc import Collection, Mapping
from typing import Any

MAX_VALUES = 4096


def listed_values(argument: str, values: object) -> list[Any]:
    """`values` as a list of distinct, plain Python values."""
    if isinstance(values, str | Mapping) or not isinstance(values, Collection):
        raise TypeError(f"{argument} must be a list of values, such as [1, 4, 16], but got {values!r:.60}.")
    if not 1 <= len(values) <= MAX_VALUES:
        raise ValueError(f"{argument} must list between 1 and {MAX_VALUES} values, but has {len(values)}.")
    plain = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
    labels = [label_of(value) for value in plain]
    if len(set(labels)) < len(labels):
        raise ValueError(f"{argument} lists a value twice: {plain!r:.80}. Give each once.")
    return plain


def label_of(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.10g}" if isinstance(value, float) else str(value).removeprefix("torch.")


def describe(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} = {label_of(value)}" for name, value in settings.items())


class Sliders:
    """Each slider's `options`, and the `settings` that they stand at: the first option, unless told."""

    def __init__(self, options: Mapping[str, Any] | None, defaults: Mapping[str, Any] | None) -> None:
        options = {} if options is None else options
        if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
            raise TypeError(
                f"sliders must map names to values, such as {{'points': [64, 512]}}, but got {options!r:.60}."
            )
        self.options = {name: listed_values(f"sliders[{name!r}]", each) for name, each in options.items()}
        self.settings = {name: values[0] for name, values in self.options.items()}
        if defaults is not None and not isinstance(defaults, Mapping):
            raise TypeError(f"defaults must map slider names to values, but got {defaults!r:.60}.")
        self.move(defaults or {})

    def move(self, changes: Mapping[str, Any]) -> None:
        for name, value in changes.items():
            if name not in self.options:
                raise ValueError(f"There is no slider named {name!r}. The sliders are {list(self.options)}.")
            if value not in self.options[name]:
                raise ValueError(f"{name} must be one of {self.options[name]!r:.200}, but got {value!r}.")
        self.settings = {**self.settings, **changes}
