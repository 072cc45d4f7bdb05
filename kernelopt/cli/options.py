"""The options that several commands share. Their values are checked with the settings."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from kernelopt.config import resolve
from kernelopt.settings import Settings

PROVIDERS = "anthropic, vertex, bedrock, claude-code, codex or relay"
ModelFile = Annotated[
    Path,
    Argument(metavar="FILE", help="Defines get_inputs(), and Model or a kernel's run().", show_default=False),
]
Out = Annotated[Path | None, Option(metavar="RUN", help="The run's directory.", show_default="runs/NAME")]
Resume = Annotated[bool, Option("--resume", help="Go on with --out if it exists.")]
Device = Annotated[str | None, Option(metavar="cuda|cpu", help="Where to run.", show_default="a GPU if there is one")]
Effort = Annotated[
    str | None,
    Option(metavar="quick|standard|thorough", help="quick leaves out max-autotune.", show_default="standard"),
]
Vendor = Annotated[
    str | None,
    Option(
        metavar="keep|tune|replace",
        help="Leave cuBLAS and cuDNN calls alone, tune them, or also rewrite them.",
        show_default="replace",
    ),
]
Precision = Annotated[
    str | None, Option(metavar="default|tf32", help="tf32 allows TF32 matmuls, on both sides.", show_default="default")
]
Autocast = Annotated[
    str | None, Option(metavar="bf16|fp16", help="Run both sides under torch.autocast.", show_default="off")
]
NoRules = Annotated[bool, Option("--no-rules", help="Switch the built-in rules off.")]
BudgetMinutes = Annotated[
    float | None, Option(help="Aim to finish within this long, from start-up to the final verdict.")
]
Seed = Annotated[int | None, Option(help="For weights and input draws.", show_default="0")]
CacheDir = Annotated[Path | None, Option(metavar="DIR", help="For compile results.", show_default="~/.cache/kernelopt")]
CacheGb = Annotated[float | None, Option(help="Prune compile results to this many GiB.", show_default="10")]
PassEnv = Annotated[
    list[str] | None, Option(metavar="NAME", help="A credential in the environment that the model needs. Repeatable.")
]
Config = Annotated[Path | None, Option(metavar="TOML", help="A settings file. Options override it.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's directory.", show_default=False)]
Llm = Annotated[
    str | None,
    Option(
        metavar="PROVIDER",
        help=f"builtin, {PROVIDERS}. An LLM costs money, and is sent your model's source.",
        show_default="builtin",
    ),
]
LlmModel = Annotated[str | None, Option(metavar="MODEL", help="For every role.", show_default="claude-sonnet-5-6")]
LlmBaseUrl = Annotated[str | None, Option(metavar="URL", help="Any server that speaks the Messages protocol.")]
RelayWait = Annotated[
    float | None, Option(metavar="MINUTES", help="Poll for each relayed answer this long before exiting.")
]
BudgetUsd = Annotated[float | None, Option(help="Never spend more on an LLM for one problem.")]
Memory = Annotated[
    str | None,
    Option(metavar="off|run|DIR", help="Where an LLM's edits and lessons last.", show_default="in the cache"),
]
TotalBudgetUsd = Annotated[float | None, Option(help="Never spend more on an LLM for the whole campaign.")]
RayAddress = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Join this Ray cluster (or `auto`), from one of its nodes.")
]
FreezeWeights = Annotated[
    bool, Option("--freeze-weights", help="Let both sides keep weight-derived values between calls.")
]


def settings_of(context: Context, base: Settings | None = None) -> Settings:
    """Every option that is named after a setting overrides it."""
    options: dict[str, Any] = context.params
    chosen = {
        name: None if value is False or value in ((), []) else value  # a flag that is absent overrides nothing
        for name, value in options.items()
        if name in Settings.__struct_fields__ or name.startswith(("llm_", "relay_"))
    }
    return resolve(options.get("config"), base, rules=False if options.get("no_rules") else None, **chosen)
