"""Checks a solution against a problem: `burnish check`."""

from burnish.checker.checker import Checker, check_once
from burnish.checker.options import Options
from burnish.checker.problem import ProblemFile

__all__ = ["Checker", "Options", "ProblemFile", "check_once"]
