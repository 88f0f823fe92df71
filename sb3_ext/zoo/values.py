"""Python-style values, such as ``dict(net_arch=[64, 64], activation_fn=nn.ReLU)``: parsed, never evaluated."""

import ast
from collections import Counter
from typing import Any

import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers, torch_layers
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_ext.core.errors import nearest_hint
from sb3_ext.nn.policies.extractors import BoardCNN, ImageAndVectorExtractor, NarrowCNN, SmallCNN
from sb3_ext.zoo.odd_spaces import ODD_SPACE, describe_odd_space

_ACTIVATIONS = (
    "ELU",
    "GELU",
    "Hardtanh",
    "Identity",
    "LeakyReLU",
    "Mish",
    "ReLU",
    "SELU",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Tanh",
)
_OPTIMIZERS = ("Adagrad", "Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")
_SB3_CLASSES = (
    RMSpropTFLike,
    HerReplayBuffer,
    buffers.ReplayBuffer,
    buffers.DictReplayBuffer,
    buffers.RolloutBuffer,
    buffers.DictRolloutBuffer,
    torch_layers.FlattenExtractor,
    torch_layers.NatureCNN,
    torch_layers.CombinedExtractor,
)
ALLOWED_NAMES: dict[str, type] = {
    **{f"nn.{name}": getattr(th.nn, name) for name in _ACTIVATIONS},
    **{f"optim.{name}": getattr(th.optim, name) for name in _OPTIMIZERS},
    **{cls.__name__: cls for cls in (*_SB3_CLASSES, BoardCNN, NarrowCNN, SmallCNN, ImageAndVectorExtractor)},
}
CLASS_KEYS = ("features_extractor_class", "activation_fn", "optimizer_class")
"""The keys of a nested mapping whose values are classes."""
_WORDS = {"true": True, "false": False, "null": None}


def allowed_class(name: str) -> type | None:
    """The class that ``name`` stands for, if it is on the allow-list. It may start with ``th.`` or ``torch.``."""
    return ALLOWED_NAMES.get(name.removeprefix("th.").removeprefix("torch."))


def parse_value(text: str) -> Any:
    """The value that ``text`` spells with literals, lists, tuples, dicts, ``dict(...)`` and allowed class names."""
    try:
        return _convert(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        if odd_space := ODD_SPACE.search(text):
            raise ValueError(describe_odd_space(odd_space[0])) from None
        raise ValueError(f"cannot be parsed ({getattr(error, 'msg', 'it nests too deeply')}). Check its brackets.") from None


def spell_value(value: Any) -> str:
    """The inverse of ``parse_value``."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {spell_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(spell_value, value))}]"
    if isinstance(value, tuple):
        return f"({''.join(f'{spell_value(item)}, ' for item in value).rstrip()})"
    if isinstance(value, type):
        return next(name for name, cls in ALLOWED_NAMES.items() if cls is value)
    return repr(value).replace("inf", "1e999") if isinstance(value, float) else repr(value)


def _convert(node: ast.expr | None, key: object = None) -> Any:
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=ast.Constant(value=int() | float() as number)) if (
            not isinstance(number, bool)
        ):
            return -number if isinstance(sign, ast.USub) else number
        case ast.List(elts=items):
            return [_convert(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_convert(item) for item in items)
        case ast.Dict(keys=keys, values=values) if all(isinstance(key, ast.Constant) for key in keys):
            return _mapping([_convert(key) for key in keys], values)
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(each.arg for each in keywords):
            return _mapping([each.arg for each in keywords], [each.value for each in keywords])
        case ast.Name(id=word) if word in _WORDS:
            return _WORDS[word]
        case ast.Name() | ast.Attribute():
            name = ast.unparse(node)
            if (cls := allowed_class(name)) is None:
                raise ValueError(f"uses the name {name!r}, which is not allowed. {_hint_for(name, key)}")
            return cls
    raise ValueError(
        f"holds code ({ast.unparse(node) if node else ''!s:.60}), and configs are never run. "
        "Use numbers, strings, lists, dict(...) and names such as nn.ReLU."
    )


def _hint_for(name: str, key: object) -> str:
    hint = nearest_hint(name, ALLOWED_NAMES)
    if name.startswith(("nn.", "optim.", "th.")) and hint.startswith("Did"):
        return hint
    path = name if "." in name and not name.startswith(("nn.", "optim.", "th.")) else f"your_module.{name.rpartition('.')[2]}"
    setting = key if key in CLASS_KEYS else CLASS_KEYS[0]
    example = f"`policy_kwargs: {{{setting}: {path}}}`"
    return f"For a class of your own, write a YAML mapping with its dotted path, as in {example}. {hint}"


def _mapping(keys: list[Any], values: list[ast.expr]) -> dict[Any, Any]:
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise ValueError(f"repeats the key {repeated[0]!r}. Remove one of them.")
    return {key: _convert(value, key) for key, value in zip(keys, values, strict=True)}
