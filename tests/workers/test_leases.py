import asyncio
import tempfile

from kernelopt.workers import host_lock
from kernelopt.workers.admission import AdmissionQueue


class Queue:
    """Requests made in order, and who has been let in so far."""

    def __init__(self, capacity, **needs):
        self.admission, self.requests = AdmissionQueue(capacity), {}
        self.ask(**needs)

    def ask(self, **needs):
        self.requests |= {name: asyncio.create_task(self.admission.enter(name, need)) for name, need in needs.items()}

    async def admitted(self, *leaving):
        for name in leaving:
            self.admission.leave(name)
        for _ in range(5):  # a cancellation takes several turns of the loop to admit the next
            await asyncio.sleep(0)
        return "".join(name for name, task in self.requests.items() if task.done() and not task.cancelled())


def test_small_requests_share_but_never_overtake_one_that_needs_everything():
    async def scenario():
        queue = Queue((4,), a=(1,), b=(1,), X=(4,), c=(1,))
        return [await queue.admitted(*leaving) for leaving in ("", "a", "b", "X")]

    assert asyncio.run(scenario()) == ["ab", "ab", "abX", "abXc"]


def test_waiting_sharers_go_in_together_and_a_later_one_waits_its_turn():
    async def scenario():
        queue = Queue((4,), X=(4,), a=(1,), Y=(4,), b=(1,))
        seen = [await queue.admitted(*leaving) for leaving in ("", "X")]
        queue.ask(c=(1,))
        return seen + [await queue.admitted(*leaving) for leaving in ("", "a", "b", "Y")]

    assert asyncio.run(scenario()) == ["X", "Xab", "Xab", "Xab", "XaYb", "XaYbc"]


def test_between_commands_sharers_go_in_together_and_cannot_starve_a_timing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    inside, holders = set(), {}

    async def hold(name):
        async with host_lock.holding("gpu", exclusive=name.isupper()):
            inside.add(name)
            await asyncio.Future()

    async def after(name):
        if name in holders:
            inside.remove(name)
            holders[name].cancel()
        else:
            holders[name] = asyncio.create_task(hold(name))
        for _ in range(10):  # each is longer than a poll
            await asyncio.sleep(0.005)
        return "".join(sorted(inside))

    async def scenario():
        return [await after(name) for name in "XaYbXcabY"]

    assert asyncio.run(scenario()) == ["X", "X", "X", "X", "ab", "ab", "b", "Y", "c"]


def test_a_request_for_more_than_there_is_gets_in_alone():
    async def scenario():
        queue = Queue((4,), a=(1,), X=(9,), b=(1,))
        return [await queue.admitted(*leaving) for leaving in ("", "a", "X")]

    assert asyncio.run(scenario()) == ["a", "aX", "aXb"]


def test_what_a_holder_gives_back_lets_the_next_in():
    async def scenario():
        queue = Queue((4, 10), a=(4, 6), b=(1, 4), c=(1, 0))
        before = await queue.admitted()
        queue.admission.give_back("a", (1, 0))
        return before, await queue.admitted()

    assert asyncio.run(scenario()) == ("a", "ab")


def test_every_resource_must_fit():
    async def scenario():
        return await Queue((4, 10), a=(1, 6), b=(1, 4), c=(1, 1)).admitted()

    assert asyncio.run(scenario()) == "ab"


def test_a_cancelled_request_stops_holding_up_the_queue():
    async def scenario():
        queue = Queue((2,), a=(1,), X=(2,), b=(1,))
        before = await queue.admitted()
        queue.requests["X"].cancel()
        return before, await queue.admitted()

    assert asyncio.run(scenario()) == ("a", "ab")


def test_a_request_cancelled_just_as_it_is_admitted_gives_its_place_back():
    async def scenario():
        queue = Queue((1,), a=(1,), b=(1,), c=(1,))
        await queue.admitted()
        queue.admission.leave("a")
        queue.requests["b"].cancel()
        return await queue.admitted()

    assert asyncio.run(scenario()) == "ac"
