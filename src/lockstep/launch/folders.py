"""Folders that a flag names."""

import os
import tempfile


def is_writable_folder(path: str) -> bool:
    """Makes it if need be."""
    try:
        os.makedirs(path or ".", exist_ok=True)
        tempfile.TemporaryFile(dir=path or ".").close()
    except (OSError, ValueError):
        return False
    return True
