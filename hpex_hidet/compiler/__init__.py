"""`torch.compile(model, backend="hpex_hidet")`, which puts our ops in a model and leaves the rest to Inductor."""

from hpex_hidet.compiler._report import Report, report

__all__ = ["Report", "report"]
