"""Turns the loops of an Inductor reduction into straight-line code for one chunk of one row."""

import ast
import copy
from typing import NamedTuple

from kernelopt.rules.inductor.kernel_syntax import NotUnderstood, callee, expression, require, targets


class Reduction(NamedTuple):
    """A kind of reduction, and how the programs of a row combine their partial results."""

    exchange: str  # a function of kernels/row_exchange.py
    finaliser: str
    identities: tuple[str, ...]


# By the operation that updates the accumulators.
REDUCTIONS = {
    "+": Reduction("row_sum", "tl.sum", ("0",)),
    "triton_helpers.maximum": Reduction("row_max", "triton_helpers.max2", ("float('-inf')",)),
    "triton_helpers.minimum": Reduction("row_min", "triton_helpers.min2", ("float('inf')",)),
    "triton_helpers.online_softmax_combine": Reduction(
        "row_softmax", "triton_helpers.online_softmax_reduce", ("float('-inf')", "0")
    ),
    "triton_helpers.welford_reduce": Reduction("row_moments", "triton_helpers.welford", ("0", "0", "0")),
}
ELEMENTWISE = {
    "float": {""},
    "tl": {"arange", "broadcast_to", "div_rn", "fma", "full", "maximum", "minimum", "sigmoid", "sqrt_rn"}
    | {"device_assert", "rand", "randn", "where", "zeros"},
    "triton_helpers": {"div_floor_integer", "maximum", "minimum", "promote_to_tensor", "remainder_integer"},
}
GLOBALS = {"float", "libdevice", "tl", "tl_math", "triton_helpers"}


class Value(NamedTuple):
    """The identity of an expression's value. Those with the same number are equal, whichever loop they are in."""

    number: int
    origins: frozenset[str]  # "column" and "memory", where it depends on them


class Fold(NamedTuple):
    """A reduction that a loop accumulates, and the value that it reduces."""

    reduction: Reduction
    operand: str


def operands(node: ast.expr, operator: type[ast.operator]) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, operator):
        return operands(node.left, operator) + operands(node.right, operator)
    return [node]


def is_bounds_mask(node: ast.expr) -> bool:
    return {ast.unparse(part) for part in operands(node, ast.BitAnd)} <= {"r0_mask", "xmask", "None"}


class Flattener(ast.NodeTransformer):
    """Reads a kernel's statements in order and leaves the rewritten ones in `body`."""

    def __init__(self, pointers: list[str], row_length: int) -> None:
        self.pointers = pointers
        self.row_length = row_length
        self.body: list[ast.stmt] = []
        self.exchanges = 0
        self.masked = True
        self.saves_a_pass = False
        self.in_loop = False
        self.values: dict[str, Value] = {}
        self.scope = {name: self.intern(name) for name in (*pointers, *GLOBALS, "XBLOCK", "R0_BLOCK", "row")}
        self.definitions: dict[str, ast.stmt] = {}
        self.folds: dict[tuple[str, ...], Fold] = {}
        self.held: dict[tuple[str, ...], tuple[str, ast.Call]] = {}
        self.last_stores: dict[tuple[str, ...], tuple[ast.stmt, ast.expr]] = {}
        self.loaded: dict[str, set[tuple[str, ...]]] = {pointer: set() for pointer in pointers}
        self.stored: dict[str, set[tuple[str, ...]]] = {pointer: set() for pointer in pointers}
        self.shared_stores: set[str] = set()

    def flatten(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            if isinstance(node, ast.For):
                self.loop(node)
            else:
                self.emit(node)
        require(self.exchanges and self.saves_a_pass and not self.folds)
        # Programs are not ordered, so memory that is both read and written must belong to one of them.
        for pointer in self.pointers:
            if self.loaded[pointer] and self.stored[pointer]:
                require(pointer not in self.shared_stores)
                require(len(self.loaded[pointer] | self.stored[pointer]) == 1)

    def intern(self, key: str, *origins: str) -> Value:
        return self.values.setdefault(key, Value(len(self.values), frozenset(origins)))

    def value(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name):
            require(node.id in self.scope)
            return self.scope[node.id]
        node = copy.deepcopy(node)
        origins: set[str] = set()
        for name in ast.walk(node):
            if isinstance(name, ast.Name):
                value = self.value(name)
                origins |= value.origins
                name.id = f"v{value.number}"
        return self.intern(ast.unparse(node), *origins)

    def loop(self, node: ast.For) -> None:
        require(ast.unparse(node.target) == "r0_offset" and not node.orelse)
        require(ast.unparse(node.iter) in {f"{r}(0, r0_numel, R0_BLOCK)" for r in ("range", "tl.range")})
        body = self.take_folds(node.body)
        outer = set(self.scope)
        self.scope["r0_offset"] = self.intern("r0_offset", "column")
        self.in_loop = True
        for inner in body:
            require(outer.isdisjoint(targets(inner)))
            self.emit(inner)
        self.in_loop = False
        require(all(fold.operand in self.scope for fold in self.folds.values()))
        # After the loop these would mean the last chunk's values, which this program does not have.
        self.scope = {name: value for name, value in self.scope.items() if name in outer}

    def take_folds(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Remove each accumulator's start and update. Any other use of it is then an unknown name."""
        require(not self.folds)
        assignments = [node for node in body if isinstance(node, ast.Assign)]
        commits = {targets(node)[0]: node for node in assignments if targets(node)[0] in self.scope}
        carried_to = {self.committed(name, node.value): name for name, node in commits.items()}
        taken: list[ast.stmt] = list(commits.values())
        for node in assignments:
            if carried_to.keys().isdisjoint(targets(node)):
                continue
            require(carried_to.keys() >= set(targets(node)))
            accumulators = tuple(carried_to.pop(name) for name in targets(node))
            fold = self.folds[accumulators] = self.match_update(node.value, accumulators)
            for name, identity in zip(accumulators, fold.reduction.identities, strict=True):
                self.remove_start(name, identity)
            taken.append(node)
        require(not carried_to)
        return [node for node in body if node not in taken]

    def committed(self, accumulator: str, node: ast.expr) -> str:
        if isinstance(node, ast.Call) and callee(node) == "tl.where" and len(node.args) == 3:
            require(is_bounds_mask(node.args[0]) and ast.unparse(node.args[2]) == accumulator)
            node = node.args[1]
        return ast.unparse(node)

    def match_update(self, node: ast.expr, accumulators: tuple[str, ...]) -> Fold:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            operation, args = "+", [node.left, node.right]
        elif isinstance(node, ast.Call) and callee(node) in REDUCTIONS:
            operation, args = callee(node), node.args
        else:
            raise NotUnderstood
        names = [ast.unparse(arg) for arg in args]
        count = len(REDUCTIONS[operation].identities)
        require(len(names) > count)
        operand = names.pop(0 if operation == "triton_helpers.welford_reduce" else count)
        require(tuple(names[:count]) == accumulators)
        return Fold(REDUCTIONS[operation], operand)

    def remove_start(self, accumulator: str, identity: str) -> None:
        # Only float32, because two partials must fit in one word.
        forms = {f"{accumulator} = tl.full([XBLOCK, R0_BLOCK], {identity}, tl.float32)"}
        if identity == "0":
            forms.add(f"{accumulator} = tl.zeros([XBLOCK, R0_BLOCK], tl.float32)")
        start = self.definitions.get(accumulator)
        if start is None or ast.unparse(start) not in forms:
            raise NotUnderstood
        for node in self.body:
            names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
            require(node is start or accumulator not in names)
        self.body.remove(start)
        del self.scope[accumulator]

    def emit(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            self.assign(node)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
            raise NotUnderstood
        elif callee(node.value) == "tl.store":
            self.store(node, node.value)
        elif callee(node.value) == "tl.debug_barrier":
            self.body.append(node)
        else:
            self.value(self.visit(node.value))
            self.body.append(node)

    def assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        names = targets(node)
        if node.value is None or not all(name.isidentifier() for name in names):
            raise NotUnderstood
        node.value = self.visit(node.value)
        value = self.value(node.value)
        if names == ("xmask",):
            require(ast.unparse(node.value) == "xindex < xnumel" or callee_of_slice(node.value) == "tl.full")
            node.value = expression("tl.full([XBLOCK, 1], True, tl.int1)")
        elif names == ("r0_mask",) and callee_of_slice(node.value) == "tl.full":
            self.masked = False
        elif names == ("r0_mask",):
            require(ast.unparse(node.value) == "r0_index < r0_numel")
            node.value = expression(f"(r0_index < r0_numel) | ({self.row_length} % R0_BLOCK == 0)")
        for position, name in enumerate(names):
            self.scope[name] = self.intern(f"{value.number}[{position}]", "memory") if names[1:] else value
            self.definitions[name] = node
        self.body.append(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = callee(node)
        if name == "tl.load":
            return self.load(node)
        if ast.unparse(node) == "tl.program_id(0)":
            return expression("row")
        if any(name == reduction.finaliser for reduction in REDUCTIONS.values()):
            return self.finalise(node)
        module, _, function = name.partition(".")
        is_cast = isinstance(node.func, ast.Attribute) and node.func.attr in {"to", "broadcast_to"}
        require(is_cast or module in {"libdevice", "tl_math"} or function in ELEMENTWISE.get(module, ()))
        return node

    def hold(self, prefix: str, node: ast.expr, *origins: str) -> str:
        name = f"{prefix}{len(self.values)}"
        self.scope[name] = self.intern(name, "memory", *origins)
        self.body.append(ast.Assign([ast.Name(name, ast.Store())], node, lineno=0))
        return name

    def finalise(self, node: ast.Call) -> ast.expr:
        args = tuple(ast.unparse(arg) for arg in node.args)
        for accumulators, (reduction, operand) in self.folds.items():
            if callee(node) == reduction.finaliser and args[: len(accumulators) + 1] == (*accumulators, "1"):
                require(not self.in_loop and not node.keywords)
                board = f"boards + {self.exchanges} * CHUNKS"
                call = f"{reduction.exchange}({operand}, {board}, chunk, {self.row_length}, R0_BLOCK, LANES)"
                self.exchanges += 1
                del self.folds[accumulators]
                return expression(self.hold("reduced", expression(call)))
        raise NotUnderstood

    def place(self, address: ast.expr, mask: ast.expr) -> tuple[str, ...]:
        """The pointer, then what tells two accesses through it apart."""
        pointer = ast.unparse(operands(address, ast.Add)[0])
        require(pointer in self.pointers)
        return pointer, str(self.value(address).number), str(self.value(mask).number)

    def load(self, node: ast.Call) -> ast.expr:
        options = {keyword.arg: keyword.value for keyword in node.keywords}
        require(len(node.args) == 2 and options.keys() <= {"cache_modifier", "eviction_policy", "other"})
        address, mask = node.args
        place = self.place(address, mask)
        origins = self.value(address).origins
        self.loaded[place[0]].add(place)
        key = (*place, str(self.value(options["other"]).number) if "other" in options else "")
        if place in self.last_stores:
            stored = ast.unparse(self.last_stores[place][1])
            rounded = f"tl.broadcast_to({stored}, [XBLOCK, R0_BLOCK]).to({place[0]}.dtype.element_ty)"
            name = self.hold("stored", expression(rounded), *origins)
        elif key in self.held:
            name, first = self.held[key]
            # The first load is now the last use, so the later one's cache hint is the right one.
            first.keywords = node.keywords
            self.scope[name] = self.values[name]
        else:
            name = self.hold("loaded", node, *origins)
            self.held[key] = name, node
            return expression(name)
        # With one row a program, loads coalesce only where the row is contiguous.
        terms = operands(address, ast.Add)
        if any(isinstance(term, ast.Name) and "column" in self.value(term).origins for term in terms):
            self.saves_a_pass = True
        return expression(name)

    def store(self, node: ast.stmt, call: ast.Call) -> None:
        require(len(call.args) == 3 and not call.keywords)
        self.generic_visit(call)
        address, value, mask = call.args
        place = self.place(address, mask)
        self.value(value)
        self.stored[place[0]].add(place)
        if self.in_loop and self.value(address).origins == {"column"} and is_bounds_mask(mask):
            if place in self.last_stores:
                self.body.remove(self.last_stores[place][0])
            self.last_stores[place] = node, value
        else:
            self.shared_stores.add(place[0])
        self.body.append(node if self.in_loop else ast.If(expression("chunk == 0"), [node], []))


def callee_of_slice(node: ast.expr) -> str:
    return callee(node.value if isinstance(node, ast.Subscript) else node)
