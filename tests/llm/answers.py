"""What a model might say in each role, and what the service would charge for it."""

import json


def role_of(request):
    fields = json.loads(request.system.rpartition("\n")[2])["properties"]  # the schema ends the system prompt
    return "planner" if "plans" in fields else "executor" if "source" in fields else "summarizer"


def asked(server, role):
    return [request for request in server.requests if role_of(request) == role]


def idea(name, kind="kernel", target=(0,), direction="tiling"):
    said = {"approach": f"Do {name}.", "evidence": "It takes long.", "predicted_gain": 2.0}
    return {"name": name, "kind": kind, "target": list(target), "direction": direction, **said}


def plans(*ideas):
    return json.dumps({"plans": ideas})


def code(source):
    return json.dumps({"notes": "As planned.", "source": source})


def lesson(text):
    return json.dumps({"lesson": text})


def tokens(requests):
    return sum(sum(request.usage.values()) for request in requests)


def dollars(requests, price_in=2, price_out=10):
    """Prices are for a million tokens, by default those of the default model."""
    prices = {
        "input_tokens": price_in,
        "cache_creation_input_tokens": 1.25 * price_in,
        "cache_read_input_tokens": 0.1 * price_in,
        "output_tokens": price_out,
    }
    return sum(prices[kind] * count for request in requests for kind, count in request.usage.items()) / 1e6
