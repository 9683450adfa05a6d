"""The handle of a tensor step, which remembers its declaration after lowering has made it an ordinary task."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from ensue.errors import Mistake
from ensue.graph import options as known
from ensue.graph.arguments import Arguments
from ensue.graph.function import Task
from ensue.graph.handle import Handle
from ensue.tensor import sharding

if TYPE_CHECKING:
    from ensue.tensor.ops import Op

# The settings that change what JAX traces or where it runs. They travel with a handle that is sent to a host.
_JAX_SETTINGS = (
    "jax_default_matmul_precision jax_default_prng_impl jax_threefry_partitionable jax_random_seed_offset "
    "jax_legacy_prng_key jax_numpy_dtype_promotion jax_numpy_rank_promotion jax_softmax_custom_jvp "
    "jax_num_cpu_devices jax_platforms"
).split()


def jax_settings() -> dict[str, Any]:
    values = jax.config.values
    return {name: getattr(values[name], "value", values[name]) for name in _JAX_SETTINGS if name in values}


def checked(options: dict[str, Any]) -> dict[str, Any]:
    """Check the options of any task, and `keep` and `shard`."""
    options = dict(options)
    own: dict[str, Any] = {name: options.pop(name) for name in ("keep", "shard") if name in options}
    if not isinstance(own.get("keep"), bool | None):
        raise Mistake(f"the option keep is {own['keep']!r}, but must be True or False")
    if "keep" in own:
        own["keep"] = own["keep"] or None
    if own.get("shard") is not None:
        own["shard"] = sharding.checked(own["shard"])
    return {**known.checked(options), **own}


class Node(Handle):
    def __init__(self, kind: str, action: Task[..., Any], given: dict[str, Any], op: Op | None = None) -> None:
        super().__init__(action, Arguments(given), {})
        self.kind = kind  # op, part, stop, load, save, grad, call or export
        self.op = op
        self.declared = self.arguments
        self.lowered = False
        self.jax_settings: dict[str, Any] | None = None  # those of the sender, if it came from another process

    def options(self, **options: Any) -> Node:
        options = checked(options)
        for name in ("keep", "shard"):
            if name in options:
                if self.kind in ("save", "export") or (name == "shard" and self.op and self.op.host):
                    raise Mistake(f"the option {name} does not apply to '{self.label}'; give it to an op")
                self.settings.pop(name, None)
                if (value := options.pop(name)) is not None:
                    self.settings[name] = value
        super().options(**options)
        return self

    def __getitem__(self, key: Any) -> Handle:
        from ensue.tensor.declare import part

        return part(self, key)

    def __iter__(self) -> Iterator[Handle]:  # type: ignore[override]
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:  # type: ignore[override]
        """The gradients for a list of variables can be unpacked. Other results have no length until they are traced."""
        variables: Any = self.declared.tree["wrt"] if self.kind == "grad" else ("",)
        if variables[0] not in ("list", "tuple"):
            raise Mistake(f"the result of '{self.label}' cannot be unpacked; pick its parts, as in result[0]")
        return len(variables[1])

    def __reduce_ex__(self, protocol: Any) -> Any:
        make, arguments, state = super().__reduce_ex__(protocol)
        return make, arguments, {**state, "jax_settings": self.jax_settings or jax_settings()}
