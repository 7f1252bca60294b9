"""JSON objects that remember where each key was written, and what is found wrong with them."""

from dataclasses import dataclass, field, replace
from typing import Any

from wenxin_appzoo.common.errors import UserError


@dataclass(frozen=True)
class Origin:
    """A key as the user wrote it, which may not be what we call it after translation."""

    source: str
    line: int | None = None
    path: tuple[str | int, ...] = ()

    def below(self, key: str | int) -> "Origin":
        return replace(self, path=(*self.path, key))

    @property
    def key(self) -> str:
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return "".join(parts).removeprefix(".")

    def __str__(self) -> str:
        place = f"{self.source}:{self.line}" if self.line else self.source
        return f"{place}: {self.key}" if self.path else place


class Block(dict[str, Any]):
    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self.origin = origin
        self._origins: dict[str, Origin] = {}

    def where(self, key: str) -> Origin:
        return self._origins.get(key) or self.origin.below(key)

    def put(self, key: str, value: Any, origin: Origin) -> None:
        self[key] = value
        self._origins[key] = origin

    def move(self, key: str, target: "Block", new_key: str | None = None) -> None:
        if key in self:
            target.put(new_key or key, self.pop(key), self.where(key))

    def peek(self, key: str) -> "Block":
        """The block under `key`, or an empty one. A wrong type is left for validation."""
        value = self.get(key)
        return value if isinstance(value, Block) else Block(self.where(key))

    def open(self, key: str) -> "Block":
        """Like `peek`, but a missing block is added."""
        self.setdefault(key, self.peek(key))
        return self.peek(key)

    def detach(self, key: str) -> "Block":
        """Like `peek`, but the block is removed."""
        return self.pop(key) if isinstance(self.get(key), Block) else self.peek(key)

    def blocks_in(self, key: str) -> list["Block"]:
        items = self.get(key)
        return [item for item in items if isinstance(item, Block)] if type(items) is list else []

    def fill_from(self, base: "Block") -> None:
        """Take from `base` each key that is missing here, at any depth. Lists are not merged."""
        for key, value in base.items():
            if key not in self:
                self.put(key, adopt(value, base.where(key)), base.where(key))
            elif key not in TABLES and isinstance(self[key], Block) and isinstance(value, Block):
                self[key].fill_from(value)


# The keys inside these are the user's data; half of one table and half of another is neither.
TABLES = ("label_map", "columns", "class_weights", "logit_bias", "response_format")
UNSET = (None, "", "None")


def adopt(value: Any, origin: Origin) -> Any:
    """A deep copy in which every object is a Block. Existing Blocks keep their origins."""
    if isinstance(value, list | tuple):
        return [adopt(item, origin.below(index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value.__fspath__() if hasattr(value, "__fspath__") else value
    known = value if isinstance(value, Block) else Block(origin)
    block = Block(known.origin)
    for key, item in value.items():
        block.put(str(key), adopt(item, known.where(key)), known.where(key))
    return block


class ConfigError(UserError):
    def __init__(self, problems: list[tuple[Origin, str]]) -> None:
        # Readers inherit from each other, so one mistake can be found several times.
        unique = sorted(dict.fromkeys(problems), key=lambda p: (p[0].source, p[0].line or 0))
        lines = [f"{origin}: {message}" for origin, message in unique]
        heading = [f"the config has {len(lines)} errors:"] if len(lines) > 1 else []
        super().__init__("\n  ".join(heading + lines))


@dataclass
class Findings:
    """Collects every error and every key without effect, so that they are shown at once."""

    errors: list[tuple[Origin, str]] = field(default_factory=list)
    ignored: list[tuple[Origin, str]] = field(default_factory=list)

    def error(self, origin: Origin, message: str) -> None:
        self.errors.append((origin, message))

    def ignore(self, block: Block, key: str, reason: str) -> None:
        """Remove a key that has no effect, if it is there."""
        if key in block:
            self.ignored.append((block.where(key), reason))
            del block[key]

    def raise_errors(self) -> None:
        if self.errors:
            raise ConfigError(self.errors)

    def describe_ignored(self) -> str:
        """One line a key, however many readers and fields repeat it."""
        groups: dict[tuple[str, str], set[str]] = {}
        for origin, reason in self.ignored:
            groups.setdefault((_pattern(origin), reason), set()).add(origin.key)
        lines = [
            f"  {pattern if len(keys) > 1 else min(keys)}: {reason}"
            for (pattern, reason), keys in groups.items()
        ]
        return "\n".join(["These config keys have no effect:", *lines]) if lines else ""


def _pattern(origin: Origin) -> str:
    path = ["*" if isinstance(part, int) else part for part in origin.path]
    if len(path) > 2 and path[0] == "dataset_reader":
        path[1] = "*"
    return ".".join(path)
