"""Builds the module: one executable for each kernel of a plan, and the host functions."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import builtin, func, hal, iree_tensor_ext

from epigemm.mlir.dsl.values import Value, as_value
from epigemm.mlir.module.bindings import Bindings
from epigemm.mlir.module.host import VARIANT, HostFunctions
from epigemm.mlir.module.plan import Dispatch, Frame, Plan
from epigemm.mlir.module.targets import declare_device, executable_target
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Gpu, Target


def module_of(plan: Plan, problem: Problem, target: Target) -> str:
    bindings = Bindings(problem, target, plan.workspace)
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            declare_device(module, target)
            for dispatch in plan.dispatches:
                _executable(dispatch, problem, target, bindings)
            HostFunctions(problem, plan, bindings).build()
        module.operation.verify()
        return str(module)


def _executable(dispatch: Dispatch, problem: Problem, target: Target, bindings: Bindings) -> None:
    layout = bindings.layout()
    executable = hal.ExecutableOp(dispatch.name, sym_visibility="private")
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        variant = hal.ExecutableVariantOp(VARIANT, executable_target(target))
        with ir.InsertionPoint(variant.regions[0].blocks.append()):
            _export(dispatch, problem, layout)
            with ir.InsertionPoint(builtin.ModuleOp().body):
                function = func.FuncOp(dispatch.name, ([], []))
                for name, text in (_schedule(dispatch, target) | dispatch.attributes).items():
                    function.attributes[name] = ir.Attribute.parse(text)
                with ir.InsertionPoint(function.add_entry_block()):
                    dispatch.body(Frame(problem, target, bindings, dispatch.stand_ins))
                    func.ReturnOp([])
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


def _export(dispatch: Dispatch, problem: Problem, layout: Any) -> None:
    index = ir.IndexType.get()

    def attribute(number: int) -> Any:
        return ir.IntegerAttr.get(index, number)

    export = hal.ExecutableExportOp(dispatch.name, layout, ordinal=attribute(0))
    if dispatch.shared_bytes:
        export.workgroup_local_memory = attribute(dispatch.shared_bytes)
    block = export.regions[0].blocks.append(ir.Type.parse("!hal.device"), index)
    with ir.InsertionPoint(block):
        if dispatch.grid:
            m = problem.m if isinstance(problem.m, int) else Value(block.arguments[1]).to("i64")
            counts = [as_value(count, "index").ir for count in (*dispatch.grid(m), 1, 1)[:3]]
        else:
            workload = [block.arguments[1]] * problem.has_runtime_m
            counts = iree_tensor_ext.DispatchWorkgroupCountFromSliceOp(workload).results
        hal.ReturnOp(counts)
