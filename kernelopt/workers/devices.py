"""Which device to use, found without importing torch."""

import ctypes
import importlib.metadata

from kernelopt.errors import InputError
from kernelopt.settings import DeviceKind


def gpu_count() -> int:
    """The GPUs that this process may use. It initialises the driver, so do not fork afterwards."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed or importlib.metadata.version("torch").endswith("+cpu") else count.value


def choose(wanted: DeviceKind | None) -> DeviceKind:
    if wanted != "cpu" and gpu_count():
        return "cuda"
    if wanted == "cuda":
        raise InputError("There is no CUDA device that torch can use here. Set the device to cpu.")
    return "cpu"


def gpu_identity() -> str | None:
    """The UUID of the first visible GPU, which is the same in every process and container."""
    if not gpu_count():
        return None
    uuid = ctypes.create_string_buffer(16)
    return None if ctypes.CDLL("libcuda.so.1").cuDeviceGetUuid_v2(uuid, 0) else uuid.raw.hex()
