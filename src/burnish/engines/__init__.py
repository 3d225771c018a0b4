"""Joins a recipe to a model. It needs nothing that compiles or searches, and the judge only on another machine."""

from burnish.engines.dynamo import CompileEngine, DynamoEngine, baseline_engine, baseline_model
from burnish.engines.exported import ExportEngine
from burnish.engines.loading import load
from burnish.engines.start import dynamo_engine, hand_over

__all__ = [
    "CompileEngine",
    "DynamoEngine",
    "ExportEngine",
    "baseline_engine",
    "baseline_model",
    "dynamo_engine",
    "hand_over",
    "load",
]
