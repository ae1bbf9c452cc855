"""Giving the candidate the reference's weights: by seeded value, else by name, else by shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from kernelvet.construction import Slot

_MOST_GUESSES = 6
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Link:
    """The candidate's tensor that holds one of the reference's."""

    reference: str
    candidate: str
    transposed: bool = False


@dataclass(frozen=True)
class Matching:
    """A guess at how the two models' drawn weights correspond. With no links, the same seed gives the same weights."""

    links: tuple[Link, ...] = ()

    def describe(self) -> str:
        if not self.links:
            return "by seeded value"
        return "by name" if all(link.reference == link.candidate for link in self.links) else "by shape"


def is_trainable(slot: Slot) -> bool:
    """Whether training may give the tensor any value. Other buffers may be masks or tables that a kernel relies on."""
    return slot.role == "parameter" or (slot.name or "").endswith(_STATISTICS)


def _named(slots: Sequence[Slot]) -> dict[str, Slot]:
    return {slot.name: slot for slot in slots if slot.name}


def _squeezed(slot: Slot) -> list[int]:
    return [size for size in slot.shape if size != 1]


def _layouts(reference: Slot, candidate: Slot) -> list[bool]:
    """Whether the candidate may hold the tensor as it is (False) or transposed (True)."""
    if math.prod(reference.shape) != math.prod(candidate.shape):
        return []
    flipped = len(reference.shape) == 2 and candidate.shape == reference.shape[::-1] and min(candidate.shape) > 1
    if flipped:
        return [False, True] if candidate.shape == reference.shape else [True, False]
    return [False]


def seeded_alike(reference: Sequence[Slot], candidate: Sequence[Slot], prebuilt: bool) -> bool:
    """Whether the candidate holds no random values that the reference doesn't."""
    known = {slot.mark for slot in reference}
    held = [slot for slot in candidate if (slot.name and not slot.constant if prebuilt else slot.drawn)]
    return all(slot.mark in known for slot in held)


def matchings(reference: Sequence[Slot], candidate: Sequence[Slot], prebuilt: bool) -> list[Matching]:
    """The guesses worth a baseline run, likeliest first."""
    wanted = [slot for slot in _named(reference).values() if not slot.constant or prebuilt]
    held = _named(candidate)
    by_name = {slot.name: held[slot.name] for slot in wanted if slot.name in held and _layouts(slot, held[slot.name])}
    spare = [slot for slot in held.values() if (not slot.constant or prebuilt) and slot.name not in by_name]
    options = []
    for slot in wanted:
        partners = [by_name[slot.name]] if slot.name in by_name else _likeliest_first(slot, spare)
        if partners:
            options.append([Link(str(slot.name), str(p.name), flip) for p in partners for flip in _layouts(slot, p)])
    own = _named(reference)
    guesses = [
        Matching(links)
        for links in itertools.islice(_assignments(options), _MOST_GUESSES)
        if any(link.transposed or own[link.reference].mark != held[link.candidate].mark for link in links)
    ]
    return [Matching(), *guesses] if seeded_alike(reference, candidate, prebuilt) else [*guesses, Matching()]


def _likeliest_first(slot: Slot, spare: Sequence[Slot]) -> list[Slot]:
    fitting = [other for other in spare if _layouts(slot, other)]
    return sorted(fitting, key=lambda other: (other.mark != slot.mark, _squeezed(other) != _squeezed(slot)))


def _assignments(options: Sequence[Sequence[Link]]) -> Iterator[tuple[Link, ...]]:
    """One link from each list, with no candidate tensor used twice. A list whose tensors are all taken gives none."""
    pending: list[tuple[int, tuple[Link, ...]]] = [(0, ())]
    while pending:
        depth, chosen = pending.pop()
        if depth == len(options):
            yield chosen
            continue
        taken = {link.candidate for link in chosen}
        extended = [(*chosen, link) for link in options[depth] if link.candidate not in taken] or [chosen]
        pending.extend((depth + 1, links) for links in reversed(extended))


def needs_no_proof(matching: Matching, reference: Sequence[Slot], candidate: Sequence[Slot], prebuilt: bool) -> bool:
    """Whether a mismatch under this matching is the candidate's fault even though no run has proven the matching."""
    if not matching.links:
        return seeded_alike(reference, candidate, prebuilt)
    linked = {link.candidate for link in matching.links if link.reference == link.candidate}
    known = {slot.mark for slot in reference}
    unexplained = [s for s in _named(candidate).values() if not (s.constant or s.name in linked or s.mark in known)]
    missing = [s for s in _named(reference).values() if not (s.constant or s.name in linked)]
    return not unexplained and not missing


@dataclass(frozen=True)
class Target:
    """Where in the candidate's construction one reference tensor is set."""

    index: int
    transposed: bool = False
    name: str | None = None  # of the candidate's tensor, if it keeps the weight as it is


def linked_targets(matching: Matching, candidate: Sequence[Slot]) -> dict[str, Target]:
    held = _named(candidate)
    return {
        link.reference: Target(held[link.candidate].index, link.transposed, link.candidate)
        for link in matching.links
        if link.candidate in held
    }


def settable(
    matching: Matching, reference: Sequence[Slot], candidate: Sequence[Slot]
) -> tuple[list[dict[str, Target]], bool]:
    """Ways to set every weight that the candidate is known to hold, and whether the first is the only possible one.

    A baseline run proves nothing about weights that start constant, such as a norm's ones and zeros.
    """
    certain = linked_targets(matching, candidate)
    options = []
    for name, slot in _named(reference).items():
        if name in certain or not is_trainable(slot):
            continue
        equal = [other for other in candidate if other.mark == slot.mark]
        if not slot.constant:
            if equal:
                kept = next((other.name for other in equal if other.name and other.shape == slot.shape), None)
                certain[name] = Target(equal[0].index, name=kept)
            continue
        twins = [o for o in equal if o.name and (o.role == "parameter") == (slot.role == "parameter")]
        namesake = [o for o in equal if o.name == name]
        strangers = [o for o in twins if o.name not in _named(reference)]
        if partners := namesake + strangers:
            options.append([Link(name, str(other.name)) for other in partners])
    ways = itertools.islice(_assignments(options), _MOST_GUESSES)
    claimed = [link.candidate for links in options for link in links]
    forced = len(options) == len(claimed) == len(set(claimed))
    return [{**linked_targets(Matching(links), candidate), **certain} for links in ways], forced


def dropped(targets: Mapping[str, Target], reference: Sequence[Slot], candidate: Sequence[Slot]) -> set[str]:
    """Parameters that start constant and that the candidate has nowhere to keep: it relies on their first values."""
    used = {target.index for target in targets.values()}
    if any(slot.index not in used and slot.name not in _named(reference) for slot in _named(candidate).values()):
        return set()
    marks = {slot.mark for slot in candidate}
    vectors = [s for s in _named(reference).values() if s.role == "parameter" and math.prod(s.shape) > 1]
    return {str(s.name) for s in vectors if s.constant and s.name not in targets and s.mark not in marks}


def unmatched(targets: Mapping[str, Target], reference: Sequence[Slot], candidate: Sequence[Slot]) -> bool:
    """Whether a drawn weight was not found in the candidate, though that holds a spare tensor of its size."""
    used, known = {target.index for target in targets.values()}, {slot.mark for slot in reference if not slot.constant}
    spare = [slot for slot in _named(candidate).values() if slot.index not in used and slot.mark not in known]
    missing = [s for name, s in _named(reference).items() if is_trainable(s) and not s.constant and name not in targets]
    return any(_layouts(slot, other) for slot in missing for other in spare)


def lacks_one(matching: Matching, reference: Sequence[Slot], candidate: Sequence[Slot]) -> bool:
    """Whether one of the reference's drawn tensors is neither linked nor held with the same values."""
    linked, held = {link.reference for link in matching.links}, {slot.mark for slot in candidate}
    return any(not (s.constant or name in linked or s.mark in held) for name, s in _named(reference).items())


def overrides(targets: Mapping[str, Target], values: Mapping[str, torch.Tensor]) -> dict[int, torch.Tensor]:
    return {
        target.index: (values[name].t() if target.transposed else values[name]).contiguous()
        for name, target in targets.items()
        if name in values
    }


def trained(name: str, initial: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Other values for a weight. Matrices are He-scaled, which keeps the input visible through a deep network."""
    noise = torch.randn(initial.shape, generator=generator)
    if name.endswith("running_var"):
        value = torch.exp(noise / 2)
    elif len([size for size in initial.shape if size > 1]) > 1 and bool((initial != initial.flatten()[0]).any()):
        he_scale = math.sqrt(2 * initial.shape[0] / initial.numel())
        value = noise * he_scale
    else:
        value = initial.float() + noise / 2
    return value.to(initial.dtype)
