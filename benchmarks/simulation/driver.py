"""The real driver, placing simulated devices."""

import sys
from pathlib import Path

from benchmarks.simulation.device import SimulatedDevice
from cluster.driver import main

if __name__ == "__main__":
    main(Path(sys.argv[1]), SimulatedDevice)
