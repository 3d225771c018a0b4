"""A bundle as Python that needs no Burnish."""

from burnish.export.assembly import MARK
from burnish.export.forms import kernelbench_solution, kernels_package, module, notes
from burnish.export.original import Original
from burnish.export.subject import Subject

__all__ = ["MARK", "Original", "Subject", "kernelbench_solution", "kernels_package", "module", "notes"]
