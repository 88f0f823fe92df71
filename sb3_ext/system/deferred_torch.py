"""Using SB3's Monitor and env wrappers without importing torch, which takes seconds and 200 MB."""

import sys
from importlib.util import find_spec, module_from_spec

# Wrappers use these in annotations alone, but their module imports torch.
_ANNOTATIONS = ("GymObs", "GymResetReturn", "GymStepReturn", "AtariResetReturn", "AtariStepReturn")


def defer_torch() -> None:
    """Make SB3 and sb3-contrib import their algorithms, and so torch, only on first use. Call it before importing SB3."""
    _defer("stable_baselines3")
    _defer("stable_baselines3.common.type_aliases", **dict.fromkeys(_ANNOTATIONS, tuple))
    _defer("sb3_contrib")


def _defer(name: str, **known: type) -> None:
    """Install a stub that runs the module ``name`` once an attribute outside ``known`` is read.

    ``importlib.util.LazyLoader`` would run the module as soon as any of its submodules is imported.
    """
    spec = find_spec(name)
    assert spec is not None
    module = module_from_spec(spec)

    def run_and_get(attribute: str) -> object:
        assert spec.loader is not None
        if attribute.startswith("__") and attribute not in ("__all__", "__version__"):
            raise AttributeError(attribute)
        del vars(module)["__getattr__"]
        spec.loader.exec_module(module)
        return getattr(module, attribute)

    vars(module).update(known, __getattr__=run_and_get)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
