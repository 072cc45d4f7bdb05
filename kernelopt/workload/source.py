"""Reading a user's Python file, and saying what is wrong with it before any worker starts."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from kernelopt.dispatch.code import imported_packages
from kernelopt.errors import InputError
from kernelopt.workload.spec import FileWorkload, Language, SourceFile

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".onnx")
MAX_SOURCE_BYTES = 2**20
MAX_FILES = 200


def read_workload(path: str | Path) -> FileWorkload:
    source = read_source(path)
    packages = {name for text in source.texts.values() for name in imported_packages(ast.parse(text))}
    language: Language = "torch"
    if may_define(source, "run") and not may_define(source, "Model", starred=False):
        language = "helion" if "helion" in packages else "triton" if "triton" in packages else "torch"
    if language == "torch" and not may_define(source, "Model"):
        raise InputError(missing(source.name, "Model"))
    if not may_define(source, "get_inputs") and not may_define(source, "get_cases"):
        raise InputError(missing(source.name, "get_inputs"))
    return FileWorkload(source, str(Path.cwd()), language)


def missing(file: str, name: str) -> str:
    return (
        f"{file} does not define `{name}`. A model file has a class `Model` and a function `get_inputs()`; "
        "a Triton or Helion file has `run()` in place of the class."
    )


def read_source(path: str | Path) -> SourceFile:
    main = Path(path).expanduser().absolute()
    texts: dict[str, str] = {}
    queue = [main]
    while queue:
        file = queue.pop(0)
        if (name := file.relative_to(main.parent).as_posix()) in texts:
            continue
        if len(texts) == MAX_FILES:
            raise InputError(f"{main.name} imports over {MAX_FILES} files beside it. Install them as a package.")
        texts[name] = _read_text(file)
        queue += _local_imports(_parse(texts[name], file), file, main.parent)
    return SourceFile(str(main), texts)


def may_define(source: SourceFile, name: str, starred: bool = True) -> bool:
    """False only where the name cannot be defined; a worker finds out the rest."""
    for node in ast.walk(ast.parse(source.texts[source.name])):
        if isinstance(node, ast.alias) and (node.asname or node.name) in (name, "*" if starred else name):
            return True
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return True
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            return True
    return False


def sibling_names(source: SourceFile) -> set[str]:
    """The top-level modules and packages that a file imports from its own folder."""
    return {relative.partition("/")[0].removesuffix(".py") for relative in list(source.texts)[1:]}


def check_siblings(reference: SourceFile, candidate: SourceFile) -> None:
    """A name means the candidate's module once that is loaded, so the reference must have imported its own by then."""
    if all(reference.texts.get(name, text) == text for name, text in list(candidate.texts.items())[1:]):
        return
    shared = sibling_names(reference) & sibling_names(candidate)
    for file, text in reference.texts.items():
        functions = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
        for node in (node for function in functions for node in ast.walk(function)):
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules = [file.replace("/", ".") if node.level else node.module or ""]
            else:
                continue
            for name in shared & {module.partition(".")[0] for module in modules}:
                raise InputError(
                    f"{file}, line {node.lineno}, imports `{name}` inside a function, and the candidate has another "
                    "module of that name. Move the import to the top of the file, or rename one of the two."
                )


def _read_text(file: Path) -> str:
    if file.suffix in _CHECKPOINTS:
        raise InputError(f"{file} is a checkpoint. Name a Python file whose `Model` loads it.")
    try:
        if file.stat().st_size > MAX_SOURCE_BYTES:
            raise InputError(f"{file} is over the limit of 1 MiB for a source file. Load its data from another file.")
        data = file.read_bytes()
        if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
            return "\n".join(data.decode("utf-16").splitlines()) + "\n"
        return importlib.util.decode_source(data)
    except FileNotFoundError:
        raise InputError(f"{file} does not exist.") from None
    except IsADirectoryError:
        raise InputError(f"{file} is a folder. Name a Python file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, UnicodeDecodeError):
        raise InputError(f"{file} is not Python source in UTF-8. Save it as UTF-8.") from None


def _parse(text: str, file: Path) -> ast.Module:
    try:
        return ast.parse(text, str(file))
    except (SyntaxError, ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise InputError(f"{file}{line}: syntax error: {getattr(error, 'msg', error)}.") from None


def _local_imports(tree: ast.Module, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base, modules = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.relative_to(root).parents):
            base = file.parents[node.level - 1] if node.level else root
            modules = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (module.split(".") for module in modules):
            for stem in (base.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)):
                yield from (path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file())
