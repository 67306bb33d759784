"""Options that call for another rule, since they change how far an element's update reads."""

from collections.abc import Iterable
from typing import Any

from scriptoptim._optim.options import Codec, Group

# For each such option its default, and the rule for an optimizer in which a group has another value.
Variants = dict[str, tuple[Any, type]]


class _Refusing(Codec):
    """That of an optimizer whose rule does not know these options."""

    def __init__(self, codec: Codec, variants: Variants) -> None:
        self.codec, self.variants, self.parts = codec, variants, codec.parts

    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        return self.codec.encode_one(key, value)

    def decode_one(self, group: Group, name: str, value: float) -> None:
        self.codec.decode_one(group, name, value)

    def encode(self, group: Group, keys: Iterable[str]) -> dict[str, float]:
        for name, (default, _) in self.variants.items():
            if group.get(name, default) != default:
                raise ValueError(
                    f"a group has {name}={group[name]!r}, but the optimizer was built without: "
                    f"build one with {name}={group[name]!r}, and load_state_dict"
                )
        return self.codec.encode(group, keys)


def choose(variants: Variants, codec: Codec, defaults: Group, groups: list[Group]) -> dict[str, Any]:
    """The attributes that an optimizer with these groups has in place of its class's."""
    for name, (default, rule) in variants.items():
        if any(group.get(name, default) != default for group in (defaults, *groups)):
            for group in (defaults, *groups):
                group.setdefault(name, default)
            return {"_rule": rule, "_fused": None, "_codec": codec}
    return {"_codec": _Refusing(codec, variants)} if variants else {}
