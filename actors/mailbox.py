"""Sending a request to a named actor, and serving one."""

import asyncio
import os
import traceback
from typing import Any, ClassVar, TypeVar

import msgspec
import ray
import structlog

from actors import USERS_OWN, recorder
from actors.messages import Fault, Request, Response
from kernelopt.errors import ActorLost, DeviceLost, KernelOptError, describe

log = structlog.get_logger()
T = TypeVar("T")
_handles: dict[str, Any] = {}


async def ask(actor: str, request: Request, answer: type[T]) -> T:
    try:
        if actor not in _handles:
            _handles[actor] = ray.get_actor(actor)
        payload = await _handles[actor].handle.remote(msgspec.msgpack.encode(request))
    except (ValueError, ray.exceptions.RayActorError) as error:
        forget(actor)
        lost = DeviceLost if actor == request.device else ActorLost
        raise lost(f"The actor {actor} has gone ({type(error).__name__}).") from None
    response = msgspec.msgpack.decode(payload, type=Response[answer] | Fault)  # type: ignore[valid-type]
    if response.id != request.id:
        raise KernelOptError(f"{actor} answered another request than {request.id}.")
    if isinstance(response, Fault):
        raise response.exception()
    value: T = response.value
    return value


def forget(actor: str) -> None:
    _handles.pop(actor, None)


class Actor:
    """The base of our actors: it decodes requests and serves them concurrently. A subclass names those it accepts."""

    accepts: ClassVar[Any]

    def __init__(self) -> None:
        os.environ["HOME"] = os.environ.get(f"{USERS_OWN}HOME", os.environ.get("HOME", "/"))
        # Ray sets this to 1, which workers would inherit, and a CPU's timings with them.
        os.environ.pop("OMP_NUM_THREADS", None)
        if threads := os.environ.get(f"{USERS_OWN}OMP_NUM_THREADS"):
            os.environ["OMP_NUM_THREADS"] = threads
        recorder.connect(type(self).__name__)
        log.debug("actor_started", pid=os.getpid())

    async def live(self) -> None:
        """Never returns, so that its caller learns when this actor dies."""
        await asyncio.Event().wait()

    async def serve(self, request: Any) -> object:
        raise NotImplementedError

    async def handle(self, payload: bytes) -> bytes:
        request = msgspec.msgpack.decode(payload, type=self.accepts)
        with structlog.contextvars.bound_contextvars(run=request.run, request=request.id):
            try:
                return msgspec.msgpack.encode(Response(request.id, await self.serve(request)))
            except KernelOptError as error:
                return msgspec.msgpack.encode(Fault(request.id, type(error).__name__, str(error)))
            except Exception as error:
                log.error("fault", traceback=traceback.format_exc())
                return msgspec.msgpack.encode(Fault(request.id, "", f"{type(self).__name__} failed: {describe(error)}"))
