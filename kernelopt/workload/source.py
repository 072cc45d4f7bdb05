"""Reading a user's Python file, and saying what is wrong with it before any worker starts."""

import ast
import importlib.util
import os
from pathlib import Path

from kernelopt.compiler.edit_source import imported_packages
from kernelopt.errors import InputError
from kernelopt.workload.imports import above_packages, files_of, imports_in, own_package_root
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
    """The file and what it imports from its folder, or from its package if its imports need that."""
    main = Path(path).expanduser().absolute()
    if ".." in main.parts:  # the names of the folders above it matter
        main = Path(os.path.realpath(main.parent), main.name)
    root = main.parent
    while isinstance(found := _read_from(root, main), Path):
        root = above_packages(found)
    return SourceFile(str(main), found)


def _read_from(root: Path, main: Path) -> dict[str, str] | Path:
    """The texts that `main` needs, by path from `root`; or a higher folder, if an import reaches above `root`."""
    bases = [root / folder for folder in reversed(main.relative_to(root).parents)]
    texts: dict[str, str] = {}
    queue = [main, *filter(Path.is_file, (package / "__init__.py" for package in bases[1:]))]
    while queue:
        file = queue.pop(0)
        if (name := file.relative_to(root).as_posix()) in texts:
            continue
        if len(texts) == MAX_FILES:
            raise InputError(
                f"{main.name} imports over {MAX_FILES} files beside it. "
                "Install them as a package, and import them by that package's name."
            )
        texts[name] = _read_text(file)
        for level, parts in imports_in(_parse(texts[name], file)):
            if not level:
                local = next(filter(None, (files_of(parts, base) for base in bases)), [])
                above = None if local else own_package_root(parts, main)
            elif level < len(file.parents):
                local, above = files_of(parts, file.parents[level - 1]), file.parents[level]
            else:
                continue
            if above and above in root.parents:
                return above
            queue += local
    return texts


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
    """The top-level modules and packages that a file imports from its own folder, and its own package."""
    files = list(source.texts)[0 if source.package else 1 :]
    return {relative.partition("/")[0].removesuffix(".py") for relative in files}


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
