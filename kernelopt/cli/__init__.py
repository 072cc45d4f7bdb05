"""The `kernelopt` command."""

import time

BEGAN = time.time()  # before the command's imports, which the user waits for too
