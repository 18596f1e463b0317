"""From the text of a formula or a condition to a tree, and back. formulaic's parser is given R's operators."""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import as_label

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
# From the loosest to the tightest, as in R. "call" stands before every parenthesis; "^neg" is the minus in x^-1.
PRECEDENCE = (
    ("~",),
    (",",),
    ("=",),
    ("|",),
    ("&",),
    ("not",),
    COMPARISONS,
    ("+", "-"),
    ("*", "/"),
    ("%in%", "%notin%", "%%", "%/%"),
    (":",),
    ("neg",),
    ("^", "^neg"),
    ("call",),
)
PREFIXES = ("not", "neg", "^neg", "call")
SPELLINGS = {"**": "^", "&&": "&", "||": "|", "and": "&", "or": "|", "!": "not", "in": "%in%", "%": "%%", "//": "%/%"}
CONSTANTS = {"TRUE": 1.0, "True": 1.0, "FALSE": 0.0, "False": 0.0, "Inf": math.inf}
NUMPY = {"maximum": "pmax", "minimum": "pmin", "where": "ifelse", "ceil": "ceiling"}
NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
TOKEN = re.compile(
    r"""(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)L?(?![\w.])
    | (?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*') | (?P<column>`(?:[^`\\]|\\.)+`)
    | (?P<operator>%in%|%/%|%%|\*\*|//|&&|\|\||[=!<>]=|(?:not\s+in|and|or|not|in)(?![\w.])|[-+*/^:~,=<>&|!%])
    | (?P<call>NAME)\s*\( | (?P<name>NAME) | (?P<open>[(\[]) | (?P<close>[)\]]) | (?P<other>\S)""".replace(
        "NAME", NAME
    ),
    re.VERBOSE,
)


class Expression(NamedTuple):
    """A node of the tree.

    `kind` is an operator; "column", "number", "truth" or "text", with a `value`; "call" or "=", with the name of the
    function or its argument as the `value`; "NA" for a missing value; or "." for all other columns.
    A sum holds `a - b` as `a + neg(b)`.
    """

    kind: str
    args: tuple["Expression", ...] = ()
    value: Any = None

    def __str__(self) -> str:
        """As R prints it."""
        kind, args = self.kind, list(map(str, self.args))
        if kind == "column":
            is_plain = (
                (match := TOKEN.fullmatch(self.value)) and match["name"] and self.value not in (*CONSTANTS, ".", "NA")
            )
            return self.value if is_plain else _quoted(self.value, "`")
        if kind in ("number", "truth", "text"):
            number = "" if kind == "text" else str(as_label(self.value)).replace("inf", "Inf")
            return {"number": number, "truth": str(bool(self.value)).upper()}.get(kind) or _quoted(self.value, '"')
        if kind == "+":
            rest = zip(self.args[1:], args[1:], strict=True)
            return args[0] + "".join(f" - {text[1:]}" if arg.kind == "neg" else f" + {text}" for arg, text in rest)
        if kind in ("call", "("):
            return f"{self.value or ''}({', '.join(args)})"
        if prefix := {"neg": "-", "not": "!", "=": f"{self.value} = ", ".": ".", "NA": "NA"}.get(kind):
            return prefix + "".join(args)
        return (kind if kind in "^/:" else f" {kind} ").join(args)

    @property
    def name(self) -> str:
        """What a variable that holds it is called."""
        return self.value if self.kind == "column" else str(self)

    @property
    def columns(self) -> list[str]:
        if self.kind == "column":
            return [self.value]
        return list(dict.fromkeys(part.value for part in self.walk() if part.kind == "column"))

    def walk(self) -> Iterator["Expression"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    def calls(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def replaced(self, parts: dict["Expression", "Expression"]) -> "Expression":
        return parts[self] if self in parts else self._replace(args=tuple(arg.replaced(parts) for arg in self.args))


def _quoted(text: str, mark: str) -> str:
    return mark + text.replace("\\", "\\\\").replace(mark, "\\" + mark) + mark


def parse(text: str) -> Expression:
    """The tree of an expression. Which functions and operators it may hold is for the caller to check."""
    from formulaic.errors import FormulaParsingError
    from formulaic.parser.algos import tokens_to_ast

    if len(text) > limits.FORMULA_LENGTH:
        raise InputError(f"it has more than {limits.FORMULA_LENGTH:,} characters, the limit")
    try:
        return _tree(tokens_to_ast(_tokens(text), _operators()), 0)
    except FormulaParsingError as error:
        raise InputError("an operator is out of place; put it in parentheses with its argument") from error


@cache
def _operators() -> Any:
    from formulaic.parser.types import Operator, OperatorResolver

    class Operators(OperatorResolver):
        @property
        def operators(self) -> list[Operator]:
            return [
                Operator(
                    symbol,
                    arity=1 if symbol in PREFIXES else 2,
                    precedence=precedence,
                    associativity="right" if symbol in (*PREFIXES, "^") else "left",
                    fixity="prefix" if symbol in PREFIXES else "infix",
                )
                for precedence, symbols in enumerate(PRECEDENCE)
                for symbol in symbols
            ]

    return Operators()


def _tokens(text: str) -> Iterator[Any]:
    """formulaic's own tokens hold the inside of a call as Python source, so these are finer. A value's is its leaf."""
    from formulaic.parser.types import Token

    def leaf(kind: str, value: Any = None) -> Any:
        return Token(Expression(kind, (), value), kind="value")  # type: ignore[arg-type]

    closers, wants_value, last = list[str](), True, ""
    for match in TOKEN.finditer(text):
        kind = match.lastgroup or ""
        word = match[kind]
        symbol = "%notin%" if re.fullmatch(r"not\s+in", word) else SPELLINGS.get(word, word)
        if kind == "operator" and wants_value and (symbol in ("+", "-", "not") or (symbol == "~" and not last)):
            yield from [leaf("nothing")] * (symbol == "~")
            symbol = {"-": "^neg" if last == "^" else "neg"}.get(symbol, symbol)
            yield from [Token(symbol, kind="operator")] * (symbol != "+")
        elif kind == "other" or symbol == "not" or wants_value == (kind in ("operator", "close")):
            hint = "; put a name with spaces or signs in `backquotes`" * (kind != "operator" and word not in "\"'`)")
            raise InputError(
                f"{shown(text[match.start() :][:20])} at character {match.start() + 1} is unexpected{hint}"
            )
        elif kind == "operator":
            yield Token(symbol, kind="operator")
        elif kind in ("call", "open"):
            closers.append("]" if word == "[" else ")")
            yield from (Token("call", kind="operator"), Token("(", kind="context"))
            yield from (leaf("function", {"(": "", "[": "c"}.get(word, word)), Token(",", kind="operator"))
        elif kind == "close":
            if not closers or closers.pop() != word:
                raise InputError(f"the {word} at character {match.start() + 1} closes nothing")
            yield Token(")", kind="context")
        elif kind in ("text", "column"):
            yield leaf(kind, re.sub(r"\\(.)", r"\1", word[1:-1]))
        elif kind == "number" or word in CONSTANTS:
            yield leaf("truth" if word in CONSTANTS and word != "Inf" else "number", float(CONSTANTS.get(word, word)))
        else:
            yield leaf(word) if word in (".", "NA") else leaf("column", word)
        if len(closers) > limits.FORMULA_DEPTH:
            raise _too_deep()
        wants_value, last = kind in ("operator", "call", "open"), symbol
    if wants_value or closers:
        raise InputError("it ends too soon" if wants_value else f"a {closers[-1]} is missing")


def _too_deep() -> InputError:
    return InputError(f"it is nested more than {limits.FORMULA_DEPTH} deep, the limit")


def _tree(node: Any, depth: int) -> Expression:
    """A run of one associative operator becomes one node, so that a long sum is not a deep tree."""
    if depth > limits.FORMULA_DEPTH:
        raise _too_deep()
    if not hasattr(node, "operator"):
        return node.token
    symbol = node.operator.symbol
    run, parts = next((own for own in (("+", "-"), (",",), ("&",), ("|",)) if symbol in own), ()), []
    while hasattr(node, "operator") and node.operator.symbol in run:
        right = _tree(node.args[1], depth + 1)
        parts.append(Expression("neg", (right,)) if node.operator.symbol == "-" else right)
        node = node.args[0]
    if run:
        return Expression(run[0], (_tree(node, depth + 1), *reversed(parts)))
    args = tuple(_tree(arg, depth + (symbol != "call")) for arg in node.args)
    if symbol == "call":
        return _call(args[0])
    if symbol == "=":
        if args[0].kind != "column":
            raise InputError("write == to compare")
        return Expression("=", args[1:], args[0].value)
    if symbol == "%notin%":
        return Expression("not", (Expression("%in%", args),))
    if symbol in COMPARISONS and args[0].kind in COMPARISONS:
        raise InputError(f"join two comparisons with &, as in {args[0]} & {args[0].args[1]} {symbol} {args[1]}")
    return Expression(symbol.replace("^neg", "neg"), args)


def _call(inside: Expression) -> Expression:
    if inside.kind != ",":
        raise InputError("~ cannot stand in parentheses")
    function, *args = inside.args
    if function.value == "" and len(args) == 1:
        return Expression("(", tuple(args))
    name = function.value.removeprefix("np.") or "c"
    name = NUMPY.get(name, name)
    if name == "Q" and len(args) == 1 and args[0].kind == "text":  # patsy's way to quote a name
        return Expression("column", (), args[0].value)
    return Expression("call", tuple(args), name)
