"""Python's branches and loops on sizes and on data, kept in the graph or else checked by it."""

from onnxscript_ops.capture.control_flow.branches import forked
from onnxscript_ops.capture.control_flow.conversion import Conversion, need
from onnxscript_ops.capture.control_flow.sites import Site, converted

__all__ = ["Conversion", "Site", "converted", "forked", "need"]
