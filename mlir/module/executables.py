"""Builds the module: one executable for each kernel of a plan, and the host functions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import builtin, func, hal, iree_tensor_ext

from epigemm.mlir.dsl.values import Value, as_value
from epigemm.mlir.module.bindings import extents_of, index_attribute, pipeline_layout
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.host import VARIANT, HostFunctions
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.module.targets import declare_device, executable_target
from epigemm.spec.bindings import BindingTable
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.workspace import Workspace


class Module(NamedTuple):
    mlir: str
    bindings: BindingTable


def module_of(plan: Plan, problem: Problem, target: Target) -> Module:
    constants = (*problem.launch_sizes, *plan.choices)
    scratch = Workspace.holding(plan.regions, problem.smallest, constants)
    bindings = BindingTable(problem, target, scratch, constants)
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            declare_device(module, target)
            for dispatch in plan.dispatches:
                with _executable(dispatch, target, bindings):
                    dispatch.body(Frame(target, bindings, plan.regions, plan.reduced_blocks))
            HostFunctions(plan, bindings).build()
        module.operation.verify()
        return Module(str(module), bindings)


@contextmanager
def _executable(dispatch: Dispatch, target: Target, bindings: BindingTable) -> Iterator[None]:
    """The `with` block is the body of the executable's kernel."""
    visibility = "public" if dispatch.routines else "private"  # or IREE drops what it never calls
    executable = hal.ExecutableOp(dispatch.name, sym_visibility=visibility)
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        variant = hal.ExecutableVariantOp(VARIANT, executable_target(target))
        with ir.InsertionPoint(variant.regions[0].blocks.append()):
            _export(dispatch, bindings)
            for ordinal, name in enumerate(dispatch.routines, 1):
                hal.ExecutableExportOp(
                    name, pipeline_layout(bindings), ordinal=index_attribute(ordinal)
                )
            with ir.InsertionPoint(builtin.ModuleOp().body):
                function = func.FuncOp(dispatch.name, ([], []))
                for name, text in (_schedule(dispatch, target) | dispatch.attributes).items():
                    function.attributes[name] = ir.Attribute.parse(text)
                with ir.InsertionPoint(function.add_entry_block()):
                    yield
                    func.ReturnOp([])
                dispatch.define_routines()
            hal.ExecutableVariantEndOp()
        hal.ExecutableEndOp()


def _schedule(dispatch: Dispatch, target: Target) -> dict[str, str]:
    """Tells IREE to lower a kernel of our own as it stands."""
    if not dispatch.grid:
        return {}
    sizes = ""
    if isinstance(target, Gpu):
        sizes = f"workgroup_size = [{dispatch.threads}, 1, 1] subgroup_size = {target.wave_size}"
    pipeline = f"pipeline = #iree_codegen.no_pipeline {sizes}"
    return {"translation_info": f"#iree_codegen.translation_info<{pipeline}>"}


def _export(dispatch: Dispatch, bindings: BindingTable) -> None:
    """Declares the kernel, with the function that computes its grid from a call's sizes."""
    layout = pipeline_layout(bindings)
    export = hal.ExecutableExportOp(dispatch.name, layout, ordinal=index_attribute(0))
    if dispatch.shared_bytes:
        export.workgroup_local_memory = index_attribute(dispatch.shared_bytes)
    sizes = [ir.IndexType.get()] * len(bindings.passed)
    block = export.regions[0].blocks.append(ir.Type.parse("!hal.device"), *sizes)
    passed = dict(zip(bindings.passed, list(block.arguments)[1:], strict=True))
    with ir.InsertionPoint(block):
        if dispatch.grid:
            grid = dispatch.grid(extents_of(bindings, lambda name: Value(passed[name]).to("i64")))
            counts = [as_value(count, "index").ir for count in (*grid, 1, 1)[:3]]
        else:
            workload = [passed[name] for name in bindings.constants]
            counts = iree_tensor_ext.DispatchWorkgroupCountFromSliceOp(workload).results
        hal.ReturnOp(counts)
