"""The coefficients of a Newton-Schulz iteration: a triple, a list with one for each iteration, or a name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scriptoptim._optim.options import Codec
from scriptoptim._optim.values import Group

Triple = tuple[float, float, float]
Triples = Triple | Sequence[Triple] | str

# The numbers that timm and pytorch-optimizer have under these names. Polar Express is Amsel et al., 2025.
_NAMED: dict[str, list[Triple]] = {
    "original": [(3.4445, -4.775, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.237312490495555, -23.157747414558198, 16.680568411445915),
        (4.082441999064835, -2.893047735332586, 0.5252849256975648),
        (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
        (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
        (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
        (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
        (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
        (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
    ],
    "polar_express_safer": [
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.0429299351667245, -2.808917465908704, 0.5000178451051299),
        (3.8916678022926563, -2.7724841532176825, 0.5060648178503389),
        (3.285753657755658, -2.3681294933425394, 0.46449024233003117),
        (2.3005307116270983, -1.6111665557258408, 0.3833374427545273),
        (1.8631210546382593, -1.2042160621002727, 0.3421879560523383),
        (1.8382572152247512, -1.1779263289537742, 0.3396513038637379),
        (1.8749999923301852, -1.2499999836060613, 0.374999991275876),
    ],
}


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _listed(key: str, value: Any) -> list[Any]:
    if isinstance(value, str) and value in _NAMED:
        return _NAMED[value]
    if _is_sequence(value) and len(value) > 0:
        triples = list(value) if _is_sequence(value[0]) else [value]
        if all(_is_sequence(triple) and len(triple) == 3 for triple in triples):
            return triples
    raise ValueError(f"{key} is {value!r}, but must be 3 numbers, a list of such, or one of {tuple(_NAMED)}")


def _names(count: int) -> list[str]:
    """As `triples_of` in scripted/rules/newton_schulz.py reads them."""
    return [
        f"ns_{letter}{number if number > 1 else ''}" for number in range(1, count + 1) for letter in "abc"
    ]


@dataclass(frozen=True)
class TriplesCodec(Codec):
    key: str = "ns_coefficients"

    def _by_name(self, key: str, value: Any) -> Mapping[str, Any]:
        if key != self.key:
            return super()._by_name(key, value)
        triples = _listed(key, value)
        numbers = [number for triple in triples for number in triple]
        return {"ns_triples": len(triples), **dict(zip(_names(len(triples)), numbers, strict=True))}

    def put(self, group: Group, name: str, value: Any) -> None:
        named = dict(self._by_name(self.key, group[self.key]))
        if name not in named:
            return super().put(group, name, value)
        named[name] = value
        numbers = [named[each] for each in _names(int(named["ns_triples"])) if each in named]
        triples = list(zip(*[iter(numbers)] * 3, strict=True))
        group[self.key] = triples[0] if len(triples) == 1 else triples
