"""The leases that a worker asks a host for, where the host grants each at once."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest

from kernelopt.settings import Limits
from kernelopt.workers import link as link_module
from kernelopt.workers import protocol as p
from kernelopt.workers.link import Link
from kernelopt.workers.scheduler import _deadline

FIRST_CALL, AUTOTUNE, NONE = ("shared", "first call"), ("exclusive", "autotune"), ("none", "")


class Host:
    def __init__(self, connection):
        self.connection, self.asked, self.now, self.drains = connection, [], 0.0, 0

    def serve(self):
        with self.connection, self.connection.makefile("rwb") as stream:
            while request := link_module._read(stream, p.LeaseRequest):
                self.asked.append((request.mode, request.purpose))
                stream.write(b"\0")
                stream.flush()

    def synchronize(self):
        self.drains += 1

    def work(self, *lease, seconds=0.0):
        with self.link.lease(*lease):
            self.now += seconds
            return self.asked[-1]


@pytest.fixture
def host(monkeypatch):
    ours, theirs = socket.socketpair()
    host = Host(theirs)
    host.link = Link(ours)
    monkeypatch.setattr(link_module, "time", SimpleNamespace(monotonic=lambda: host.now))
    monkeypatch.setattr(link_module, "synchronize", host.synchronize)
    thread = threading.Thread(target=host.serve)
    thread.start()
    with ours:
        yield host
        ours.shutdown(socket.SHUT_RDWR)
        thread.join()


def test_a_run_of_autotuning_steps_queues_once_a_quantum(host):
    with host.link.lease(*FIRST_CALL):
        held = {host.work(*AUTOTUNE, seconds=p.QUANTUM_SECONDS / 32) for _ in range(80)}
    assert held == {AUTOTUNE}
    assert host.asked == [FIRST_CALL, AUTOTUNE] * 3 + [NONE]


def test_earlier_work_is_drained_before_each_step(host):
    with host.link.lease(*FIRST_CALL):
        host.work(*AUTOTUNE)
        before = host.drains
        with host.link.lease(*AUTOTUNE):
            assert host.drains == before + 1


@pytest.mark.parametrize("lease", [("none", "compile"), ("exclusive", "timing"), ("exclusive", "profile")])
def test_compiling_and_measuring_end_a_kept_lease_at_once(host, lease):
    with host.link.lease(*FIRST_CALL):
        host.work(*AUTOTUNE)
        host.work(*lease)
    assert host.asked == [FIRST_CALL, AUTOTUNE, lease, FIRST_CALL, NONE]


@pytest.mark.parametrize(("lease", "asked"), [(AUTOTUNE, AUTOTUNE), (("shared", "verify"), FIRST_CALL)])
def test_it_is_given_up_at_the_first_chance_after_the_quantum(host, lease, asked):
    with host.link.lease(*FIRST_CALL):
        host.work(*AUTOTUNE)
        host.now += p.QUANTUM_SECONDS
        host.work(*lease)
        assert host.asked == [FIRST_CALL, AUTOTUNE, asked]


def test_waiting_for_the_device_counts_towards_the_quantum(host, monkeypatch):
    with host.link.lease(*FIRST_CALL):
        with host.link.lease(*AUTOTUNE):
            monkeypatch.setattr(link_module, "synchronize", lambda: setattr(host, "now", host.now + 60))
        assert host.asked[-1] == FIRST_CALL


def test_nothing_is_kept_outside_a_shared_lease_or_after_an_error(host):
    host.work(*AUTOTUNE)
    with contextlib.suppress(ZeroDivisionError), host.link.lease(*FIRST_CALL), host.link.lease(*AUTOTUNE):
        raise ZeroDivisionError
    assert host.asked == [AUTOTUNE, NONE, FIRST_CALL, AUTOTUNE, NONE]


def test_a_fault_of_the_device_still_ends_every_lease(host, monkeypatch):
    with pytest.raises(ZeroDivisionError), host.link.lease(*FIRST_CALL), host.link.lease(*AUTOTUNE):
        monkeypatch.setattr(link_module, "synchronize", lambda: 1 / 0)
    assert host.asked == [FIRST_CALL, AUTOTUNE, FIRST_CALL, NONE]


def test_a_timing_lease_is_never_kept(host):
    timing = ("exclusive", "timing")
    with host.link.lease(*FIRST_CALL):
        for _ in range(2):
            with host.link.lease(*timing):
                host.work(*AUTOTUNE)
    assert host.asked == [FIRST_CALL, timing, FIRST_CALL, timing, FIRST_CALL, NONE]


@pytest.mark.parametrize(("command", "seconds"), [(p.Build(p.Stock("default")), 600), (p.Inspect(), 60)])
def test_a_step_that_begins_as_the_quantum_ends_has_its_whole_deadline_and_no_more(command, seconds):
    limits = Limits(compile_seconds=600, run_seconds=60)
    assert _deadline(command, p.LeaseRequest(*AUTOTUNE), limits, 0)[0] - p.QUANTUM_SECONDS == seconds
