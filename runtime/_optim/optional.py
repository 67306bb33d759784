"""Options that may be None."""

from typing import Any

from scriptoptim._optim.options import Codec, Group, same


class OptionalCodec(Codec):
    def __init__(self, nones: dict[str, float], **parts: tuple[str, ...]) -> None:
        """`nones` has the number that the rule gets in place of None, for each such option."""
        super().__init__(**parts)
        self.nones = nones

    def encode_one(self, key: str, value: Any) -> dict[str, float]:
        return super().encode_one(key, self.nones.get(key) if value is None and key in self.nones else value)

    def decode_one(self, group: Group, name: str, value: float) -> None:
        if same(self.nones.get(name), value):
            group[name] = None
        else:
            super().decode_one(group, name, value)
