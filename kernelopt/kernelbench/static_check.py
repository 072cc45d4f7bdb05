"""What KernelBench's optional static check would refuse in a file. It reads text, and skips only comments."""

import re

REFUSED_WORDS = re.compile(r"\b(pass\b|try\s*:|except\s*:|except\s+\w|(import\s+|from\s+)threading)")


def objections(text: str) -> list[str]:
    code = "\n".join(line.partition("#")[0] for line in text.splitlines())
    found = []
    if refused := REFUSED_WORDS.search(code):
        found.append(f"the model or an edit has `{refused[0].split()[0].rstrip(':')}` in its code")
    if "@triton.jit" not in code:
        found.append("its edits are plain torch, so it holds no Triton kernel of its own")
    return found
