"""Running all the checks, and deciding whether a run can work."""

from kernelopt.doctor import machine, packages
from kernelopt.doctor.check import Check
from kernelopt.doctor.providers import check_providers
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.settings import DeviceKind


class Checkup(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    can_run: bool
    device: DeviceKind | None  # that a run would choose
    checks: tuple[Check, ...]


def examine(cache_dir: str | None = None) -> Checkup:
    probed = packages.probe_all()
    has_gpu = bool(probed.gpu.devices)
    checks = (
        machine.check_gpu(probed),
        packages.check_torch(probed.torch),
        packages.check_triton(probed),
        machine.check_counters(has_gpu),
        machine.check_compiler(has_gpu),
        packages.check_ray(),
        packages.check_helion(probed.helion),
        machine.check_cache(cache_dir),
        *check_providers(),
    )
    can_run = not any(check.blocks_runs for check in checks)
    return Checkup(can_run=can_run, device=("cuda" if has_gpu else "cpu") if can_run else None, checks=checks)
