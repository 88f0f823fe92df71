"""Reading and writing YAML as plain data, with limits on its size, and the line of every key for error messages."""

import codecs
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from sb3_ext.core.errors import InputError
from sb3_ext.zoo.odd_spaces import ODD_SPACE, describe_odd_space

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 20
_MOST_DUMPED_BYTES = 4_000
_QUICK_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_TOO_LARGE = f"expands to more than {MAX_VALUES:,} values, {MAX_BYTES:,} characters or {MAX_DEPTH} levels. Simplify it."
_INT, _FLOAT, _MERGE, _TIME = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "merge", "timestamp"))


class Section(dict[Any, Any]):
    """A mapping that knows the line of each of its keys."""

    lines: dict[Any, int]


def _odd_space_error(text: str, source: str, first_line: int = 0) -> InputError | None:
    """The error for the first ``ODD_SPACE`` outside a comment, if there is one."""
    for number, line in enumerate(text.splitlines()[first_line:], first_line + 1):
        if match := ODD_SPACE.search(re.split(r"(?:^|[ \t])#", line)[0]):
            return InputError(f"{source}:{number}: {describe_odd_space(match[0])}")
    return None


class _Loader(yaml.SafeLoader):
    # YAML 1.1 reads the slice 3:6 as the number 186, 010 as 8, and 3e-4 as text. Numbers here are Python's.
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT, _TIME)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._text = text
        self._source = source
        self._n_values = 0

    def fetch_more_tokens(self) -> None:
        # The scanner reads far ahead, at a cost that grows with the square of the depth.
        if self.flow_level + len(self.indents) > 2 * MAX_DEPTH:
            raise InputError(f"{self._source}: {_TOO_LARGE}")
        super().fetch_more_tokens()

    def scan_plain(self) -> yaml.ScalarToken:
        line = self.line
        token = super().scan_plain()
        for match in ODD_SPACE.finditer(token.value):
            around = token.value[max(match.start() - 1, 0) : match.end() + 1 : 2]
            if not (len(around) == 2 and around.isalpha()):  # Between two letters it may be intended.
                raise _odd_space_error(self._text, self._source, line) or ValueError(repr(match[0]))
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._n_values += not isinstance(parent, yaml.MappingNode) or index is not None
        if self._n_values > MAX_VALUES:
            raise InputError(f"{self._source}: {_TOO_LARGE}")
        return super().compose_node(parent, index)

    def construct_section(self, node: yaml.MappingNode) -> Section:
        section = Section(self.construct_mapping(node, deep=True))
        section.lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}
        return section

    def construct_ordered_dict(self, node: yaml.SequenceNode) -> Section:
        """The one Python tag that RL Zoo writes into the configs of its runs."""
        return self.construct_section(yaml.MappingNode("", [tuple(pair.value) for pair in node.value[0].value]))

    def construct_class_name(self, path: str, node: yaml.Node) -> str | None:
        """Read a Python class's tag as the class's short name, if it is on the allow-list. Nothing is imported."""
        from sb3_ext.zoo.values import ALLOWED_NAMES  # Imported here, since it imports torch.

        names = {f"{cls.__module__}.{cls.__name__}": name for name, cls in ALLOWED_NAMES.items()}
        return names[path] if path in names else self.construct_other_object(node)

    def construct_other_object(self, node: yaml.Node) -> str | None:
        return self.construct_undefined(node)


_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?\d[\d_]*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _FLOAT, re.compile(r"[-+]?((\d[\d_]*(\.[\d_]*)?|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|nan|NaN))$"), list("-+.0123456789")
)
_Loader.add_constructor(_INT, lambda _, node: int(node.value.replace("_", "")))
_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_section)
_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:collections.OrderedDict", _Loader.construct_ordered_dict)
# These two come from values of RL Zoo's -params.
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", partial(_Loader.construct_sequence, deep=True))
_Loader.add_multi_constructor("tag:yaml.org,2002:python/name:", _Loader.construct_class_name)


class _RunLoader(_Loader):
    """Reads unknown Python objects as ``None``, since RL Zoo dumps whatever a run's flags evaluated to."""

    def construct_other_object(self, node: yaml.Node) -> str | None:
        return None


_RunLoader.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: None)


def _check_tree(root: yaml.Node, source: str) -> None:
    """Refuse repeated keys, and aliases that would expand without bound."""
    pending = [(root, 0)]
    n_values = 0
    n_characters = 0
    while pending:
        node, depth = pending.pop()
        n_values += 1
        n_characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if n_values > MAX_VALUES or n_characters > MAX_BYTES or depth > MAX_DEPTH:
            raise InputError(f"{source}: {_TOO_LARGE}")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, child in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise InputError(f"{source}:{line}: a key must be a name, not a list or a mapping.")
                if key.value in lines and key.tag != _MERGE:
                    raise InputError(f"{source}:{line}: {key.value!r} repeats line {lines[key.value]}. Remove one of them.")
                lines[key.value] = line
                pending.append((child, depth + 1))


def parse_yaml(text: str, source: str, *, skip_objects: bool = False) -> Any:
    """The data in ``text``, or ``None`` if it holds none. ``source`` names it in errors.

    :param skip_objects: Read Python objects as ``None`` instead of refusing them. They are never built.
    """
    if ODD_SPACE.search(text):  # An odd space at the end of a line is harmless, so it is stripped.
        text = "".join(line.rstrip() + "\n" for line in text.split("\n"))
    try:
        loader = (_RunLoader if skip_objects else _Loader)(text, source)
        if (root := loader.get_single_node()) is None:
            return None
        _check_tree(root, source)
        return loader.construct_document(root)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _odd_space_error(text, source) or InputError(f"{source}:{line}: is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"{source}: is not valid YAML: {' '.join(str(error).split())}.") from None


def read_mapping(path: Path, *, skip_objects: bool = False) -> Section:
    """The mapping in a YAML file, saved as UTF-8 or, with a byte-order mark, as UTF-16."""
    if path.suffix == ".py":
        raise InputError(f"{path}: is Python, and configs are never run. Write its settings as YAML.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: is larger than {MAX_BYTES:,} bytes, so it is not a config.")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        data = parse_yaml(content.decode("utf-16" if is_utf16 else "utf-8-sig"), str(path), skip_objects=skip_objects)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise InputError(f"{path}:{line}: is not UTF-8 text. Save the file as UTF-8.") from None
    if not isinstance(data, Section) or not data:
        raise InputError(f"{path}: is empty or is not a mapping. It needs `key: value` lines.")
    return data


def read_dumped(path: Path) -> dict[str, Any]:
    """The plain data of a mapping that ``dump_yaml`` or RL Zoo wrote, for listing many runs.

    LibYAML is ten times as fast as ``read_mapping``, but has neither its limits nor its messages. So it only gets small
    files without anchors, and ``read_mapping`` gets the rest.
    """
    with suppress(OSError, yaml.YAMLError, RecursionError, ValueError):
        if path.stat().st_size <= _MOST_DUMPED_BYTES:
            content = path.read_bytes()
            data = None if b"&" in content else yaml.load(content, _QUICK_LOADER)
            if data and isinstance(data, dict):
                return data
    return plain(read_mapping(path, skip_objects=True))


def plain(data: Any) -> Any:
    """``data`` with only plain dicts and lists as its containers, which any YAML library can write and read."""
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    return [plain(item) for item in data] if isinstance(data, (list, tuple)) else data


class _Dumper(yaml.SafeDumper):
    """Quotes any string that either our reader or PyYAML's would take for something else."""


_Dumper.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?[\d_.]+([eE][-+]?\d+)?$"), list("-+.0123456789"))


def dump_yaml(data: Any) -> bytes:
    """YAML that ``read_mapping`` reads back as ``data``."""
    return yaml.dump(plain(data), Dumper=_Dumper, sort_keys=False, allow_unicode=True, encoding="utf-8")
