"""Interpreting a Triton kernel whose programs wait for each other."""

import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from unittest import mock

import triton.language as tl  # noqa: F401  (the interpreter looks for it in the globals of `run_all`)
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


class Resident:
    """Keeps one row's worth of programs alive at a time: the least that must not deadlock.

    The interpreter is not thread-safe, so only one runs, and it gives way where it polls with a volatile load.
    """

    patience = 60  # seconds

    def __init__(self, kernel, chunks=lambda args: args["CHUNKS"]):
        self.kernel, self.chunks = kernel, chunks

    def __getitem__(self, grid):
        program, load = self.kernel.rewrite(), InterpreterBuilder.create_masked_load
        turn, deadline = threading.Lock(), time.monotonic() + self.patience

        def load_in_turn(*args):
            if args[-1]:  # is_volatile
                turn.release()
                time.sleep(0.001)
                turn.acquire()
                assert time.monotonic() < deadline, "a program still waits for the rest of its row"
            return load(*args)

        def run_one(args):
            with turn:
                program(**args)

        def run_all(**args):
            with (
                mock.patch.object(InterpreterBuilder, "create_masked_load", load_in_turn),
                ThreadPoolExecutor(int(self.chunks(args))) as pool,
            ):
                for future in as_completed([pool.submit(run_one, args) for _ in range(grid[0])]):
                    future.result()

        run_all.__signature__ = inspect.signature(program)
        run_all.__annotations__ = program.__annotations__
        return GridExecutor(run_all, self.kernel.arg_names, (1,))
