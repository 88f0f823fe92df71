"""An off-policy model's networks, and the choice of the back end that runs them."""

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar, cast

from sb3_ext.core.overrides import overrides
from sb3_ext.nn import support
from sb3_ext.nn.network import Network, on_backend, why_not_together
from sb3_ext.nn.precision import asks_for_bf16, gains_from_bf16
from sb3_ext.training.off_policy.buffered import Buffered

Networks = TypeVar("Networks", bound=Sequence[Network[Any]])


class Networked(Buffered, Generic[Networks]):
    """Wraps the policy's modules as ``Network`` objects, and rebuilds those whenever the modules may have changed."""

    _networks: Networks | None = None
    _acting_network: Network[Any] | None = None
    """The network whose kernels replace ``predict`` while collecting, if any."""
    _is_undisturbed = False
    """Whether the policy is safe from user code, such as callbacks and overrides, until ``learn`` ends."""
    _checked_for: Literal["learn", "rollout"] | None = None
    """How long the last choice of a back end holds. Choosing costs as much as a small update."""
    _is_collecting = False

    def make_networks(self) -> Networks:
        """Wrap the policy's modules as networks, with the one that acts first in the sequence.

        This is called again whenever the modules may have changed, so it must not create modules or optimisers.
        """
        raise NotImplementedError

    @property
    def networks(self) -> Networks:
        """The networks from ``make_networks``, on the back end that runs the model."""
        return self._current_networks() if self._networks is None else self._networks

    def _part(self, name: str) -> Any:
        """A module of the policy. SB3 trains the model's own attribute of that name, which a user may have replaced."""
        return vars(self)[name] if name in vars(self) else getattr(self.policy, name)

    @property
    def active_backend(self) -> Literal["tuned", "torch"]:
        """The back end that runs the model as it is now."""
        has_bypassed_networks = self._networks is None and overrides(self, "train")
        return "torch" if has_bypassed_networks else super().active_backend

    def _why_not_tuned(self, buffer: object) -> str | None:
        reason = support.why_altered_module(self.policy) or why_not_together(self.make_networks())
        return reason and f"the tuned back end cannot run the policy: {reason}"

    def _current_networks(self) -> Networks:
        """The networks of the policy as it is now."""
        if self._networks is not None and self._checked_for == "learn":
            return self._networks
        made = self.make_networks()
        running = self._networks if self._networks is not None and len(self._networks) == len(made) else None
        if running is not None and self._checked_for == "rollout" and all(map(Network.stands_for, running, made)):
            return running
        is_tuned = self._choose_backend()
        is_bf16 = asks_for_bf16(self.precision) and gains_from_bf16(self.device)
        pairs = zip(made, running or [None] * len(made), strict=True)
        networks = tuple(on_backend(new, is_tuned, old, is_bf16) for new, old in pairs)
        self._networks = cast(Networks, networks)
        self._acting_network = networks[0] if is_tuned and self._acts_on_kernels(networks) else None
        if self._is_undisturbed:
            self._checked_for = "learn"
        else:
            self._checked_for = "rollout" if self._is_collecting else None
        return self._networks

    def _acts_on_kernels(self, networks: Sequence[Network[Any]]) -> bool:
        return networks[0].acts_for(self.policy)

    def _kernel_actor(self) -> Network[Any] | None:
        """The network whose kernels may replace ``predict``, or ``None``.

        There is none if ``predict`` or ``train`` is overridden. An update in torch would unbind the kernels' views each time.
        """
        if self._checked_for != "learn":
            if overrides(self, "predict", "train"):
                return None
            self._current_networks()
        return self._acting_network
