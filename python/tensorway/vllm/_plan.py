"""What one worker needs of an update, and where each piece lands."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tensorway._errors import MismatchError
from tensorway._ref import Ref


class Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


Forms = Mapping[str, Form]
"""The tensors of an update, by their names in the checkpoint."""


def describe(ref: Ref) -> Forms:
    """Asks the trainer what `ref` holds. Entries that are not tensors are left out."""
    forms = {}
    for name, part in ref.items():
        if isinstance(name, str) and isinstance(dtype := getattr(part, "dtype", None), torch.dtype):
            forms[name] = Form(dtype, part.shape)
    if not forms:
        raise MismatchError("the ref must be to a dict of torch tensors by name, like a state_dict")
    return forms


@dataclasses.dataclass(frozen=True)
class Slice:
    """A box of one of the update's tensors, and the tensor that it is to fill."""

    name: str
    box: tuple[slice, ...]
    out: torch.Tensor
    """It has the box's elements in order, perhaps with some dimensions split."""
    parameter: str = ""


@dataclasses.dataclass(eq=False)
class Plan:
    """It serves for every update that has the same `forms`."""

    forms: Forms
    slices: Sequence[Slice]
    whole: Sequence[str]
    """The tensors that go through the model's `load_weights`."""
    gaps: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The parameters that such an update does not fill, and what each gets."""

    def objections(self, forms: Forms, is_optional: Callable[[str], bool]) -> list[str]:
        """What is wrong with an update of other `forms`, as far as this plan can tell."""
        found = [
            f"{name} has the shape {list(form.shape)}, and had {list(self.forms[name].shape)}"
            for name, form in forms.items()
            if name in self.forms and form.shape != self.forms[name].shape
        ]
        # A new name may fill what a missing one did, which only a new plan can show.
        if forms.keys() <= self.forms.keys():
            absent = (each for each in self.slices if each.name not in forms)
            needed = dict.fromkeys(each.name for each in absent if not is_optional(each.parameter))
            found += [f"{name} is missing" for name in needed]
        return found
