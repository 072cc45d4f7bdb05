import asyncio

from kernelopt.verify.leases import Turnstile


class Queue:
    """Requests made in order, and who has been let in so far."""

    def __init__(self, capacity, **needs):
        self.turnstile = Turnstile(capacity)
        self.requests = {name: asyncio.create_task(self.turnstile.enter(name, need)) for name, need in needs.items()}

    async def admitted(self, *leaving):
        for name in leaving:
            self.turnstile.leave(name)
        for _ in range(5):  # a cancellation takes several turns of the loop to admit the next
            await asyncio.sleep(0)
        return "".join(name for name, task in self.requests.items() if task.done() and not task.cancelled())


def test_small_requests_share_but_never_overtake_a_large_one():
    async def scenario():
        queue = Queue((4,), a=(1,), b=(1,), X=(4,), c=(1,))
        return [await queue.admitted(*leaving) for leaving in ("", "a", "b", "X")]

    assert asyncio.run(scenario()) == ["ab", "ab", "abX", "abXc"]


def test_a_request_for_more_than_there_is_gets_in_alone():
    async def scenario():
        queue = Queue((4,), a=(1,), X=(9,), b=(1,))
        return [await queue.admitted(*leaving) for leaving in ("", "a", "X")]

    assert asyncio.run(scenario()) == ["a", "aX", "aXb"]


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
        queue.turnstile.leave("a")
        queue.requests["b"].cancel()
        return await queue.admitted()

    assert asyncio.run(scenario()) == "ac"
