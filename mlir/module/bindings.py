"""The pipeline layout that declares a kernel's buffers to IREE."""

from typing import Any

from iree.compiler import ir

from epigemm.spec.bindings import BindingTable


class Bindings(BindingTable):
    def layout(self) -> Any:
        kinds = [", ReadOnly" * (index < self._problem.input_count) for index in self.bound]
        listed = ", ".join(f"#hal.pipeline.binding<storage_buffer{kind}>" for kind in kinds)
        constants = "constants = 1, " * self._problem.has_runtime_m
        return ir.Attribute.parse(f"#hal.pipeline.layout<{constants}bindings = [{listed}]>")
