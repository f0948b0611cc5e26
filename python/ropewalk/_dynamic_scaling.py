"""Dynamic NTK scaling from a dict that does not say where the scaling begins."""

import warnings
from collections.abc import Mapping
from typing import Any

_LENGTHS = "max_position_embeddings", "original_max_position_embeddings"
_ENDLESS = 2**53


def within_context(function: str | None, scaling: Any) -> Any:
    """Gives such a dict the frequencies that hold inside the model's context, whatever its size.

    It warns in the name of ``function``, if any: torch.compile cannot follow a warning.
    """
    if not isinstance(scaling, Mapping) or any(scaling.get(key) is not None for key in _LENGTHS):
        return scaling
    if (scaling.get("rope_type") or scaling.get("type")) != "dynamic" or scaling.get("alpha"):
        return scaling
    if function is not None:
        warnings.warn(
            f"ropewalk.{function}: rope_scaling of type dynamic has no max_position_embeddings, "
            "so nothing is scaled. That matches transformers up to the model's "
            'max_position_embeddings. For longer sequences pass config | config["rope_scaling"], '
            "which has that key",
            stacklevel=4,
        )
    return {**scaling, _LENGTHS[0]: _ENDLESS}
