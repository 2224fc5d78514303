"""numba's intermediate form of a function. It comes from bytecode, so no source file is needed.

The passes are numba's, run directly: its pass manager analyses the whole function again after each one.
"""

import functools
from collections import defaultdict
from types import FunctionType

from numba.core import analysis, bytecode, errors, ir, ir_utils, ssa, transforms, typed_passes
from numba.core import untyped_passes as passes
from numba.core.compiler import StateDict
from numba.core.controlflow import CFGraph
from numba.core.cpu import ParallelOptions
from numba.core.inline_closurecall import InlineClosureCallPass
from numba.core.interpreter import Interpreter
from numba.core.postproc import VariableLifetime


def _may_inline(statement: ir.Stmt) -> bool:
    """Whether it has to do with a closure, a comprehension or `reduce`."""
    node = getattr(statement, "value", None)
    if isinstance(node, ir.Expr):
        return node.op in ("make_function", "build_list") or (node.op == "getattr" and node.attr == "reduce")
    return isinstance(node, ir.Global | ir.FreeVar) and node.value is functools.reduce


def _translated(function: FunctionType, is_typed_later: bool) -> ir.FunctionIR:
    identity = bytecode.FunctionIdentity.from_function(function)
    form = Interpreter(identity).interpret(bytecode.ByteCode(identity))
    if any(_may_inline(statement) for block in form.blocks.values() for statement in block.body):
        InlineClosureCallPass(form, ParallelOptions(False), {}, is_typed_later).run()
        ir_utils.fixup_var_define_in_scope(form.blocks)
    form.blocks = transforms.canonicalize_cfg(form.blocks)
    return form


def plain_form(function: FunctionType) -> ir.FunctionIR | None:
    """In SSA, for any types of arguments. None if it cannot be read."""
    try:
        return _in_ssa(_translated(function, is_typed_later=False))
    except (errors.NumbaError, errors.UnsupportedBytecodeError):
        return None


def untyped_form(state: StateDict, function: FunctionType) -> ir.FunctionIR:
    """In SSA, without the branches that `state.args` rule out. `state` is that of a numba compiler."""
    state.func_ir = form = _translated(function, is_typed_later=True)
    state.func_id, state.nargs = form.func_id, form.arg_count
    analysis.rewrite_semantic_constants(form, state.args)
    analysis.dead_branch_prune(form, state.args)
    for step in passes.GenericRewrites, passes.RewriteDynamicRaises, passes.MakeFunctionToJitFunction:
        step().run_pass(state)
    analysis.dead_branch_prune(form, state.args)
    passes.LiteralUnroll().run_pass(state)
    analysis.dead_branch_prune(_in_ssa(state.func_ir), state.args)
    passes.LiteralPropagationSubPipelinePass().run_pass(state)
    return state.func_ir


def _in_ssa(form: ir.FunctionIR) -> ir.FunctionIR:
    """numba's own SSA, names and all. Its pass rewrites every statement twice for each variable."""
    graph = analysis.compute_cfg_from_blocks(form.blocks)
    assignments: dict[str, list[int]] = defaultdict(list)
    reads: dict[str, set[int]] = defaultdict(set)
    mentions: dict[str, list[tuple[int, ir.Stmt, bool]]] = defaultdict(list)
    for label, block in form.blocks.items():
        for statement in block.body:
            for name in {variable.name for variable in _read_by(statement)}:
                reads[name].add(label)
                mentions[name].append((label, statement, True))
            if isinstance(statement, ir.Assign):
                assignments[statement.target.name].append(label)
                mentions[statement.target.name].append((label, statement, False))
    dominators, frontiers = graph.dominators(), ssa._iterated_domfronts(graph)
    for name, labels in assignments.items():
        if len(labels) > 1 or any(labels[0] not in dominators[label] for label in reads[name]):
            joins = set().union(*(frontiers[label] for label in labels))
            _Versions(form, graph, name, joins).rename(mentions[name])
    form._definitions = ir_utils.build_definitions(form.blocks)
    return form


def _read_by(statement: ir.Stmt) -> list[ir.Var]:
    node = statement.value if isinstance(statement, ir.Assign) else statement
    return [node] if isinstance(node, ir.Var) else node.list_vars() if isinstance(node, ir.Inst) else []


class _Versions:
    """Those of one variable. `joins` are the blocks where different ones may meet."""

    def __init__(self, form: ir.FunctionIR, graph: CFGraph, name: str, joins: set[int]) -> None:
        self.blocks, self.graph, self.name, self.joins = form.blocks, graph, name, joins
        self.scope = next(iter(form.blocks.values())).scope
        self.last: dict[int, ir.Var] = {}  # By block, the one that it assigns last.
        self.phis: dict[int, ir.Var] = {}

    def rename(self, mentions: list[tuple[int, ir.Stmt, bool]]) -> None:
        """Each is a block's label, a statement in it, and whether that reads the variable or assigns it."""
        for label, statement, is_read in mentions:
            if not is_read:
                if self.last:
                    statement.target = self.scope.redefine(self.name, statement.loc)
                self.last[label] = statement.target
        current: dict[int, ir.Var] = {}
        for label, statement, is_read in mentions:
            if not is_read:
                current[label] = statement.target
                continue
            version = current.get(label) or self._on_entry(label, self.blocks[label].loc)
            if version is ir.UNDEFINED or version.name == self.name:
                continue
            if isinstance(statement, ir.Assign):
                statement.value = ir_utils.replace_vars_inner(statement.value, {self.name: version})
            else:
                ir_utils.replace_vars_stmt(statement, {self.name: version})

    def _on_entry(self, label: int, place: ir.Loc) -> ir.Var:
        while label not in self.joins:
            if (dominator := self.graph.immediate_dominators()[label]) == label:
                return ir.UNDEFINED
            label = dominator
            if label in self.last:
                return self.last[label]
        if label not in self.phis:
            self.phis[label], phi = self.scope.redefine(self.name, place), ir.Expr.phi(place)
            self.blocks[label].prepend(ir.Assign(phi, self.phis[label], place))
            for source, _ in self.graph.predecessors(label):
                phi.incoming_values.append(self.last.get(source) or self._on_entry(source, place))
                phi.incoming_blocks.append(source)
        return self.phis[label]


def strip_phis(form: ir.FunctionIR) -> None:
    typed_passes.PreLowerStripPhis()._strip_phi_nodes(form)
    form._definitions = ir_utils.build_definitions(form.blocks)
    form.variable_lifetime = VariableLifetime(form.blocks)
