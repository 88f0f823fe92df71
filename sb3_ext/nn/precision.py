"""Mixed precision for a policy's hidden layers."""

import functools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Literal

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.core.errors import nearest_hint
from sb3_ext.nn.kernels.amx import has_amx

Precision = Literal["float32", "bf16", "fp16"]
OffPolicyPrecision = Literal["float32", "bf16"]
_DTYPES = {"float32": th.float32, "bf16": th.bfloat16, "fp16": th.float16}


def dtype_of(precision: str) -> th.dtype:
    """The torch dtype that ``precision`` names."""
    if precision not in _DTYPES:
        raise ValueError(f"There is no precision {precision!r}. {nearest_hint(precision, _DTYPES)}")
    return _DTYPES[precision]


def check_precision(precision: str, device: th.device, has_kfac: bool = False) -> None:
    """Refuse what ``device`` or the optimiser cannot train with."""
    if precision == "fp16" and has_kfac:
        raise ValueError("K-FAC cannot take the scaled gradients of precision='fp16'. Pass 'bf16' or 'float32'.")
    if precision == "fp16" and device.type != "cuda":
        raise ValueError(f"precision='fp16' needs a CUDA device, not {device}. Pass 'bf16', which needs no loss scaling.")
    if precision == "bf16" and device.type == "cuda" and not _has_bf16(device):
        raise ValueError("This GPU has no bf16, and emulating it is slower than float32. Pass precision='fp16'.")


def _has_bf16(device: th.device) -> bool:
    with th.cuda.device(-1 if device.index is None else device.index):  # Torch answers for the current device.
        return th.cuda.is_bf16_supported(including_emulation=False)


def asks_for_bf16(precision: str) -> bool:
    """Whether an off-policy algorithm's ``precision`` is bf16. fp16 is refused, since these algorithms scale no loss."""
    if precision not in ("float32", "bf16"):
        raise ValueError(f"An off-policy algorithm's precision must be 'float32' or 'bf16', not {precision!r}.")
    return precision == "bf16"


@functools.cache
def gains_from_bf16(device: th.device) -> bool:
    """Whether ``device`` multiplies faster in bf16. If not, the first call warns that training runs in float32."""
    if (device.type == "cpu" and has_amx()) or (device.type == "cuda" and _has_bf16(device)):
        return True
    warnings.warn(
        f"precision='bf16' needs an Intel CPU with AMX under Linux, or a CUDA GPU with bf16. This {device.type} device is "
        "neither, so training runs in float32. Pass precision='float32' to silence this.",
        stacklevel=1,
    )
    return False


def hidden_layers_in(dtype: th.dtype, policy: ActorCriticPolicy) -> AbstractContextManager[None]:
    """Run the extractors and the MLPs under autocast.

    Autocast around a whole ``forward`` would also round the heads, and with them the log-probabilities.
    """
    bodies = {policy.pi_features_extractor, policy.vf_features_extractor, *policy.mlp_extractor.children()}
    return under_autocast(bodies, dtype, policy.device)


@contextmanager
def under_autocast(bodies: Iterable[th.nn.Module], dtype: th.dtype, device: th.device) -> Iterator[None]:
    """Run each of these modules under autocast, and hand its outputs on in float32."""
    entered: list[th.autocast] = []

    def enter(*_: object) -> None:
        entered.append(th.autocast(device.type, dtype))
        entered[-1].__enter__()

    def leave(_module: th.nn.Module, _inputs: object, output: object) -> object:
        entered.pop().__exit__(None, None, None)
        return output.float() if isinstance(output, th.Tensor) else output

    with ExitStack() as hooks:
        for body in bodies:
            hooks.enter_context(body.register_forward_pre_hook(enter))
            hooks.enter_context(body.register_forward_hook(leave, always_call=True))
        yield
