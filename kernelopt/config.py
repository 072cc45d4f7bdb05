"""Making settings from an effort, a TOML file and options, with errors that name the fix."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kernelopt.errors import InputError
from kernelopt.record import Record
from kernelopt.settings import Settings
from kernelopt.text import decoded

# How each effort differs from the defaults.
_EFFORTS: dict[str, dict[str, Any]] = {
    "quick": {
        "search": {"iterations": 2, "improvements": 1, "tune_seconds": 30},
        "limits": {"compile_seconds": 180},
        "timing": {"modes": ["eager", "default", "reduce-overhead"], "rounds": 3, "final_rounds": 6},
    },
    "thorough": {
        "search": {"iterations": 10, "plans": 8, "beam": 8, "improvements": 4, "tune_seconds": 600},
        "limits": {"compile_seconds": 1800, "run_seconds": 300},
        "timing": {"rounds": 8, "final_rounds": 20},
    },
}
MAX_CONFIG_BYTES = 2**20


def resolve(config: str | Path | None = None, base: Settings | None = None, **overrides: Any) -> Settings:
    """`base` or the effort's defaults, then the TOML file, then those overrides that are not None."""
    chosen = _merge(_spelt_out(_read_toml(Path(config))) if config else {}, _spelt_out(overrides))
    _reject_unknown(chosen, Settings)
    for name in ("cache_dir", "memory"):
        if isinstance(folder := chosen.get(name), str) and (name, folder) not in (("memory", "off"), ("memory", "run")):
            chosen[name] = str(Path(folder).expanduser().absolute())
    defaults = msgspec.to_builtins(base) if base else _EFFORTS.get(str(chosen.get("effort")), {})
    try:
        settings = msgspec.convert(_merge(defaults, chosen), Settings)
    except msgspec.ValidationError as error:
        raise InputError(_explain(error)) from None
    if settings.llm.base_url and not _is_unambiguous(settings.llm.base_url):
        raise InputError(
            "Bad value for the setting 'llm.base_url': its host and port cannot be told from the rest. "
            "In a password or token, write / ? # @ [ and ] as %2F %3F %23 %40 %5B and %5D."
        )
    return settings


def _is_unambiguous(url: str) -> bool:
    """Otherwise a part of a password could be taken for the host or the path, and be stored."""
    try:
        parts = urlsplit(url)
        stray = "@" in parts.path.replace("/@", "/") + parts.query + parts.fragment
        return bool(parts.hostname) and parts.port != 0 and not stray
    except ValueError:
        return False


def _spelt_out(values: Mapping[str, Any]) -> dict[str, Any]:
    """`llm = "relay"` and `llm_model = ...` are short for keys of the table `llm`, as on the command line."""
    spelt: dict[str, Any] = {}
    for key, value in values.items():
        if key == "llm" and isinstance(value, str):
            key = "llm_provider"
        short = key.startswith("llm_") or key == "relay_wait"
        spelt = _merge(spelt, {"llm": {key.removeprefix("llm_"): value}} if short else {key: value})
    return spelt


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over the limit of 1 MiB for a settings file.")
        return tomllib.loads(decoded(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def _merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key, {}), Mapping):
            merged[key] = _merge(merged.get(key, {}), value)
        elif value is not None:
            merged[key] = str(value) if isinstance(value, Path) else value
    return merged


def _fields(table: type[Record], prefix: str = "") -> dict[str, Any]:
    """The type of every setting and table, by dotted name."""
    found: dict[str, Any] = {}
    for field in msgspec.structs.fields(table):
        found[prefix + field.name] = field.type
        if isinstance(field.default, Record):
            found |= _fields(field.type, f"{prefix}{field.name}.")
    return found


def _reject_unknown(values: Mapping[str, Any], table: type[Record], prefix: str = "") -> None:
    fields = {field.name: field for field in msgspec.structs.fields(table)}
    for key, value in values.items():
        if key not in fields:
            by_leaf = {name.rpartition(".")[2]: name for name in _fields(Settings)}
            by_leaf |= {name: prefix + name for name in fields}
            nearest = difflib.get_close_matches(key, by_leaf, n=1)
            advice = f"Did you mean '{by_leaf[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(fields)}."
            raise InputError(f"Unknown setting '{prefix}{key}'. {advice}")
        if isinstance(value, Mapping) and isinstance(fields[key].default, Record):
            _reject_unknown(value, fields[key].type, f"{prefix}{key}.")


def _explain(error: msgspec.ValidationError) -> str:
    problem, _, where = str(error).partition(" - at `$.")
    name = where.removesuffix("`").partition("[")[0]
    choices = _choices(_fields(Settings).get(name))
    hint = f" Choose from: {', '.join(choices)}." if choices else ""
    if name == "llm.base_url":
        problem = "it must be an address that starts with http:// or https://"
    return f"Bad value for the setting '{name}': {problem}.{hint}"


def _choices(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [choice for argument in getattr(annotation, "__args__", ()) for choice in _choices(argument)]
