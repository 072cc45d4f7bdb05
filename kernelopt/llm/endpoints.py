"""How the endpoints of the Messages protocol differ: in their names for a model, their prices and their contexts."""

import ipaddress
import re

REGIONAL = 1.1  # times the global price, on Bedrock and on Vertex
SHORTEST_REPLY = 256  # tokens; a context with less room than this is too small for the prompt
_LOCAL_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".svc")
_ABOUT_LENGTH = re.compile(r"max_(completion_|new_)?tokens|max_model_len|context[ _](length|limit|size|window)")
_CONTEXT = re.compile(r"context length is (?:only )?(\d+)")
_PROMPT = re.compile(r"(?:request has |you passed |\()(\d+) (?:input tokens|in the messages)")
_PROMPT_ALONE = "exceed_context_size_error"  # llama.cpp, which takes any max_tokens


def bedrock_id(model: str) -> str:
    """Bedrock refuses a plain name, and wants an inference profile."""
    return f"global.anthropic.{model}" if model.startswith("claude-") else model


def is_claude(model: str) -> bool:
    """With or without a cloud's prefix. Open models that learnt from Claude have it later in their names."""
    return bool(re.search(r"(^|[./])claude-", model))


def is_global_profile(model: str) -> bool:
    return bedrock_id(model).rpartition("/")[2].startswith("global.")  # an ARN ends in the profile's id


def is_local(host: str) -> bool:
    """Whether the host is this machine, or on a private network. No name is looked up."""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_LOCAL_DOMAINS)


def is_about_length(reason: str) -> bool:
    return bool(_ABOUT_LENGTH.search(reason))


def fewer_tokens(reason: str, asked: int) -> int | None:
    """The max_tokens to try after a refusal, or None if a shorter reply would not help.

    That is the room which the server's figures leave, or half as many where it gives none.
    """
    if not is_about_length(reason) or _PROMPT_ALONE in reason:
        return None
    context, prompt = _CONTEXT.search(reason), _PROMPT.search(reason)
    room = int(context[1]) - int(prompt[1]) if context and prompt else asked
    fewer = room if room < asked else asked // 2
    return fewer if fewer >= SHORTEST_REPLY else None
