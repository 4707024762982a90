"""Finding objects that the user has not handed over, such as the module of a parameter."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances(kind: type[T], frozen_too: bool) -> list[T]:
    """The live instances of `kind`. Only with `frozen_too` also those that `gc.freeze()` hides.

    Try without it first: it can freeze them again only together with all younger objects.
    """
    objects = gc.get_objects()
    # An instance is younger than its class, so it can be frozen only if the class is.
    if frozen_too and not any(each is kind for each in objects):
        del objects
        gc.collect()
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return [each for each in objects if issubclass(type(each), kind)]
