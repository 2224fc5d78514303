"""`labkit doctor`: which back end will run, why, and how to fix what is missing."""

import argparse
import platform
import sys
from collections.abc import Sequence

from labkit import __version__
from labkit.cli.diagnosing import Diagnosis, Level, diagnose, why_no_gpu
from labkit.cli.probing import SystemFacts, gather

_MARGIN = 24


def main(argv: Sequence[str]) -> int:
    argparse.ArgumentParser(
        prog="labkit doctor",
        description="Launch a kernel, say which back end will run and why, and give the fix for each fault. "
        "The exit status is 1 if a line says FAILED, which means that the lessons cannot run.",
    ).parse_args(argv)
    print(f"labkit {__version__}, Python {platform.python_version()} at {sys.executable}")
    print(_machine(), end="\n\n", flush=True)
    facts = gather()
    diagnoses = diagnose(facts)
    for diagnosis in diagnoses:
        print(_format(diagnosis))
    if any("pip " in diagnosis.fix for diagnosis in diagnoses):
        print(f"\n`pip` means: {sys.executable} -m pip")
    failed = any(diagnosis.level is Level.FAILURE for diagnosis in diagnoses)
    print("\nThe lessons cannot run until each FAILED line is fixed." if failed else f"\n{_back_end(facts)}")
    return int(failed)


def _machine() -> str:
    system = f"{platform.system()} {platform.machine()}"
    try:
        from labkit.base import machine

        cores, free = machine.usable_cores(), machine.available_memory()
    except ImportError as error:
        return f"{system}. Its cores and memory are unknown: {error}"
    return f"{system}, {machine.cpu_name()}; usable cores: {cores}; free memory: {free / 1e9:.1f} GB"


def _format(diagnosis: Diagnosis) -> str:
    text = diagnosis.text + ("\nFix: " + diagnosis.fix.replace("\n", "\n     ") if diagnosis.fix else "")
    return f"{diagnosis.level.value:9}{diagnosis.topic}".ljust(_MARGIN) + text.replace(
        "\n", "\n" + " " * _MARGIN
    )


def _back_end(facts: SystemFacts) -> str:
    if facts.gpu:
        return f"Back end: CUDA on {facts.gpu}, for CUDA tensors. CPU tensors use the compiled CPU back end."
    return f"Back end: compiled CPU. {why_no_gpu(facts).text}"
