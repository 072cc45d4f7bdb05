"""A loopback server that speaks the Messages protocol, and answers from a Python callable.

    with Server(lambda request: "Hello.") as server:
        client = anthropic.Anthropic(api_key=server.key, base_url=server.url)

It also serves the paths of Vertex and Bedrock, and Bedrock's binary stream.
"""

import base64
import contextlib
import json
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self

from kernelopt.llm.provider import PREFLIGHT

KEY = "dummy-key"
_CHARACTERS_PER_TOKEN = 4
Json = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    text: str
    thinking: str = "Let me think."
    stop_reason: str = "end_turn"
    output_tokens: int | None = None  # by default, from its length; over `max_tokens`, the answer is cut off
    breaks: Literal["error", "end", "connection"] | None = None  # in place of the stream's last events
    pause: Callable[[], object] | None = None  # called once the stream has begun


@dataclass(frozen=True)
class Error:
    status: int
    type: str = "api_error"
    message: str = "Scripted."
    code: str | None = None
    retry_after: str | None = None

    @property
    def body(self) -> Json:
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": self.type, "message": self.message, **details}}


@dataclass
class Request:
    path: str
    body: Json
    authorization: str = ""
    usage: dict[str, int] = field(default_factory=dict)  # what it is billed for
    blocks: list[Json] = field(default_factory=list)  # of its reply

    @property
    def system(self) -> str:
        return _text(self.body.get("system", ""))

    @property
    def turns(self) -> list[str]:
        return [_text(message["content"]) for message in self.body["messages"]]

    @property
    def text(self) -> str:
        return "\n\n".join([self.system, *self.turns])


class Server:
    def __init__(self, respond: Callable[[Request], Answer | Error | str], delay: float = 0.0) -> None:
        self.respond, self.key = respond, KEY
        self.delay = delay  # seconds before each reply begins
        self.model: str | None = None  # that it answers as; by default, the one asked for
        self.objection: Callable[[Request], Error | None] = lambda request: None  # to any request, a preflight too
        self.refused: list[Request] = []  # by `objection`
        self.requests: list[Request] = []  # that reached `respond`, in the order of arrival
        self.preflights: list[Request] = []
        self.timeline: list[Literal["arrived", "began", "ended"]] = []
        self._cached: set[tuple[str, str]] = set()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._http.shutdown()
        self._http.server_close()

    @property
    def most_at_once(self) -> int:
        most = now = 0
        for event in self.timeline:
            now += {"arrived": 1, "began": 0, "ended": -1}[event]
            most = max(most, now)
        return most

    def input_usage(self, request: Request) -> dict[str, int]:
        """Only the system prompt is cached, and only for requests that arrive after a reply to it began."""
        system, rest = _tokens(request.system), _tokens("".join(request.turns))
        if '"cache_control"' not in json.dumps(request.body.get("system")):
            system, rest = 0, system + rest
        hit = (request.body.get("model", ""), request.system) in self._cached
        return {
            "input_tokens": rest,
            "cache_creation_input_tokens": 0 if hit else system,
            "cache_read_input_tokens": system if hit else 0,
        }

    def begin(self, request: Request) -> None:
        self._cached.add((request.body.get("model", ""), request.system))
        self.timeline.append("began")


class _Http(ThreadingHTTPServer):
    request_queue_size = 1024  # the largest limit on concurrent calls
    owner: Server


class _Handler(BaseHTTPRequestHandler):
    server: _Http

    def log_message(self, *_: Any) -> None:
        pass

    def do_POST(self) -> None:
        owner = self.server.owner
        request = Request(self.path, json.loads(self.rfile.read(int(self.headers["content-length"]))))
        request.authorization = self.headers.get("authorization", "")
        with contextlib.suppress(ConnectionError):  # the client may have given up
            if owner.key not in (self.headers["x-api-key"], self.headers.get("authorization", "").split(" ")[-1]):
                self._refuse(Error(401, "authentication_error", "The key is not valid."))
            elif error := owner.objection(request):
                owner.refused.append(request)
                self._refuse(error)
            elif request.turns == [PREFLIGHT]:
                owner.preflights.append(request)
                answer = Answer('{"ready": true}')
                message = _message(request, answer, owner.input_usage(request), owner.model)
                self.wfile.write(b"".join(self._begin_stream(message, answer)))
            else:
                self._reply(owner, request)

    def _reply(self, owner: Server, request: Request) -> None:
        owner.requests.append(request)
        owner.timeline.append("arrived")
        usage = owner.input_usage(request)
        answer = owner.respond(request)
        time.sleep(owner.delay)
        # "ended" is noted before the last bytes go, since the client's next request can follow at once.
        if isinstance(answer, Error):
            owner.timeline.append("ended")
            return self._refuse(answer)
        answer = Answer(answer) if isinstance(answer, str) else answer
        message = _message(request, answer, usage, owner.model)
        request.usage, request.blocks = message["usage"], message["content"]
        owner.begin(request)
        first, *rest = self._begin_stream(message, answer)
        self.wfile.write(first)
        if answer.pause:
            answer.pause()
        owner.timeline.append("ended")
        self.wfile.write(b"".join(rest))

    def _begin_stream(self, message: Json, answer: Answer) -> list[bytes]:
        """Sends the headers, and gives the events that are to follow."""
        binary = self.path.endswith("invoke-with-response-stream")
        self.send_response(200)
        self.send_header("content-type", "application/vnd.amazon.eventstream" if binary else "text/event-stream")
        if answer.breaks == "connection":
            self.send_header("content-length", str(2**30))
        self.end_headers()
        return list(map(_aws_frame if binary else _server_sent, _events(message, answer)))

    def _refuse(self, error: Error) -> None:
        self._send(error.status, error.body, error.retry_after)

    def _send(self, status: int, body: Json, retry_after: str | None = None) -> None:
        self.send_response(status)
        self.send_header("content-type", "application/json")
        if retry_after:
            self.send_header("retry-after", retry_after)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def _text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)


def _tokens(text: str) -> int:
    return len(text) // _CHARACTERS_PER_TOKEN


def _message(request: Request, answer: Answer, usage: dict[str, int], model: str | None) -> Json:
    text, stop, most = answer.text, answer.stop_reason, request.body["max_tokens"]
    output = answer.output_tokens or _tokens(answer.thinking + text)
    if output > most:
        text, stop, output = text[: len(text) * most // output], "max_tokens", most
    signature = f"signed-{zlib.crc32((answer.thinking + text).encode(errors='replace'))}"
    thinking = [{"type": "thinking", "thinking": answer.thinking, "signature": signature}] if answer.thinking else []
    return {
        "id": "msg_loopback",
        "type": "message",
        "role": "assistant",
        "model": model or request.body.get("model", "in the path"),
        "content": [*thinking, {"type": "text", "text": text}],
        "stop_reason": stop,
        "usage": usage | {"output_tokens": output},
    }


def _events(message: Json, answer: Answer) -> Iterator[Json]:
    start = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message | start}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        yield {
            "type": "content_block_start",
            "index": index,
            "content_block": dict.fromkeys(block, "") | {"type": kind},
        }
        half = len(block[kind]) // 2
        deltas = [{"type": f"{kind}_delta", kind: part} for part in (block[kind][:half], block[kind][half:])]
        deltas += [{"type": "signature_delta", "signature": block["signature"]}] if kind == "thinking" else []
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if answer.breaks == "error":
        yield Error(529, "overloaded_error", "Overloaded").body
    elif not answer.breaks:
        usage = {"output_tokens": message["usage"]["output_tokens"]}
        yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": usage}
        yield {"type": "message_stop"}


def _server_sent(event: Json) -> bytes:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


def _aws_frame(event: Json) -> bytes:
    """Two lengths and their checksum, string headers (type 7), the payload, and a checksum of it all."""
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in ((b":event-type", b"chunk"), (b":message-type", b"event"))
    )
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))
