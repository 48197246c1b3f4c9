"""The epilogue: its graph, its ops and reductions, and the ways in which users can spell it."""

import epigemm.spec.epilogue.torch_spellings  # noqa: F401 (it fills the tracer's SPELLINGS)
from epigemm.spec.epilogue.graph import Epilogue, Node

__all__ = ["Epilogue", "Node"]  # pickles from release 0.1 look for these here
