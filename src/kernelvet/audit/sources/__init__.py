"""Where an audit's kernels come from: folders of files, tables, and data sets on Hugging Face."""

from kernelvet.audit.sources.opening import open_source
from kernelvet.audit.sources.presets import PRESETS
from kernelvet.audit.sources.source import Source

__all__ = ["PRESETS", "Source", "open_source"]
