"""Schedules are data. A model of the device gives each nest a first one, and the neighbours of any."""

from burnish.compiler.schedule.cpu_convolution import CpuConvolutions
from burnish.compiler.schedule.gpu import Gpu
from burnish.compiler.schedule.model import Model
from burnish.compiler.schedule.tiling import Schedule
from burnish.core.device import Device

__all__ = ["Model", "Schedule", "model_of"]


def model_of(device: Device) -> Model:
    return Gpu(device) if device.kind == "cuda" else CpuConvolutions(device)
