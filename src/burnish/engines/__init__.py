"""Joins a recipe to a model. It needs capture and the runtime, and nothing that compiles, judges or searches."""

from burnish.engines.dynamo import CompileEngine, DynamoEngine, baseline_engine, baseline_model
from burnish.engines.exported import ExportEngine
from burnish.engines.start import dynamo_engine, hand_over, load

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
