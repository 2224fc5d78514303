"""From a typed kernel to machine code: for a warp if it can be widened, and otherwise for one thread."""

import re
import warnings
from typing import NamedTuple

from llvmlite.binding import ModuleRef
from numba import types

from labkit.base.numba_internals.compiler import generating
from labkit.runtime.cpu.driver import ENTRY, FRAME_BYTES, ThreadDriver
from labkit.runtime.cpu.kinds import Typed
from labkit.runtime.cpu.machine_code import Module, ObjectFile, has_feature
from labkit.runtime.cpu.state import Site
from labkit.runtime.cpu.target import target
from labkit.runtime.cpu.unit import CompilationUnit
from labkit.runtime.cpu.warp_driver import WarpDriver
from labkit.runtime.cpu.warps import ONE_THREAD, WarpLayout
from labkit.runtime.cpu.widening import Abilities, Refusal, Spread, Widened, widen

Compiled = tuple[CompilationUnit, ObjectFile]


class WideningReport(NamedTuple):
    """`refusal` says why the whole kernel runs thread by thread, if it does."""

    refusal: str | None
    lane_by_lane: list[tuple[Site, str]]
    accesses: list[tuple[Site, str, Spread]]


def _abilities() -> Abilities:
    masks = all(map(has_feature, ("avx512f", "avx512vl", "avx512bw", "avx512dq")))
    sizes = (1, 2, 4, 8) if masks else (4, 8) if has_feature("avx2") else ()
    return Abilities(sizes, 16 if has_feature("cx16") else 8, masks or has_feature("neon"))


def _inline_helpers(code: ModuleRef) -> None:
    """numba's own helpers are widened with the kernel, unless LLVM has already made vector code of them."""
    for function in code.functions:
        if function.is_declaration or function.name == ONE_THREAD:
            continue
        if b"inline" not in b" ".join(function.attributes) and not re.search(r"<\d+ x ", str(function)):
            function.add_function_attribute("alwaysinline")


def _widen(driver: WarpDriver, layout: WarpLayout, module: Module) -> Widened:
    unit = driver.unit
    code = module.link([driver.emit_thread(layout), unit.assembly()], unit.libraries)
    module.export_only([ONE_THREAD])
    module.run_passes("global_dead_code_eliminate sroa simplify_cfg")
    if unit.libraries:
        _inline_helpers(code)
    module.run_passes("always_inliner global_dead_code_eliminate")
    for function in code.functions:
        if not function.is_declaration:
            module.simplify(function)
    module.run_passes("lower_switch loop_simplify lcssa")
    pure = {function.name for function in code.functions if b"memory(none)" in b" ".join(function.attributes)}
    text, lines = str(code.get_function(ONE_THREAD)), {}
    if unit.marks_lines:  # Only in the whole module's text do the numbers of debug locations agree.
        whole = str(code)
        text = whole[whole.index(f"define void @{ONE_THREAD}") :].partition("\n}")[0] + "\n}"
        found = re.findall(r"^(!\d+) = (?:distinct )?!DILocation\(line: ([1-9]\d*)", whole, re.MULTILINE)
        lines = {name: int(line) - 1 for name, line in found}
    widened = widen(text, driver.layout, _abilities(), pure, lines, driver.pause)
    if widened.may_split and driver.layout.padded:
        raise Refusal("its warps straddle the block's rows, and their lanes may reach a barrier apart")
    return widened


def _as_warps(kernel: Typed, given: tuple[types.Type, ...], layout: WarpLayout) -> Compiled:
    unit, module = CompilationUnit(target(), recording=False, widening=True), Module(2)
    with generating(unit.context, unit):
        driver = WarpDriver(unit, kernel, given)
        widened = _widen(driver, layout, module)
        support = driver.emit_around(widened)
    module.export_only({name[1:].strip('"') for name in widened.imports})
    module.run_passes("global_dead_code_eliminate")
    module.link([unit.assembly(), support, *widened.modules], unit.libraries).verify()
    module.export_only([ENTRY])
    # One thread's code was optimised already. LLVM's whole pipeline would take longer than all the rest.
    module.run_passes("global_dead_code_eliminate sroa always_inliner global_dead_code_eliminate")
    module.run_passes("sroa sroa sccp simplify_cfg aggressive_dce")
    unit.facts.layout, unit.facts.has_loops = driver.layout, kernel.has_loops
    return unit, module.object_file()


def _as_threads(kernel: Typed, given: tuple[types.Type, ...], recording: bool) -> Compiled:
    # A recording's time goes on reading its log. But unoptimised, recursion would run out of stack sooner.
    level = 3 if not recording else 1 if kernel.recursive else 0
    unit, module = CompilationUnit(target(), recording), Module(level)
    with generating(unit.context, unit):
        support = ThreadDriver(unit, kernel, given).emit()
    module.link([unit.assembly(), support], unit.libraries).verify()
    module.export_only([ENTRY, FRAME_BYTES])
    if level == 0:
        module.run_passes("sroa simplify_cfg always_inliner global_dead_code_eliminate sroa simplify_cfg")
    module.optimise()
    return unit, module.object_file()


def compile_kernel(
    kernel: Typed, given: tuple[types.Type, ...], recording: bool, layout: WarpLayout | None
) -> Compiled:
    """`given` are the types of the values that Python passes. With no `layout`, it runs thread by thread."""
    if layout:
        try:
            return _as_warps(kernel, given, layout)
        except Refusal:
            pass
        except (LookupError, RuntimeError, ValueError) as error:
            # LLVM's optimiser can come up with code that widening has never met. The kernel is not at fault.
            compiled, name = _as_threads(kernel, given, recording), kernel.function.__name__
            text = f"labkit failed to widen kernel {name}, which runs thread by thread: {error!r}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
            return compiled
    return _as_threads(kernel, given, recording)


def explain_widening(
    kernel: Typed, given: tuple[types.Type, ...], layout: WarpLayout | None
) -> WideningReport:
    if not layout:
        return WideningReport("a block has too few threads for a vector to pay", [], [])
    unit = CompilationUnit(target(), recording=False, widening=True)
    unit.marks_lines, sites = True, unit.facts.sites
    try:
        with generating(unit.context, unit):
            widened = _widen(WarpDriver(unit, kernel, given), layout, Module(2))
    except Refusal as refusal:
        return WideningReport(
            str(refusal) + ("" if refusal.line is None else f" ({sites[refusal.line]})"), [], []
        )
    serial = {(sites[line], reason): None for line, reason in widened.lane_by_lane if line is not None}
    accesses = {
        (sites[line], action, spread): None for line, action, spread in widened.accesses if line is not None
    }
    return WideningReport(None, sorted(serial), sorted(accesses))
