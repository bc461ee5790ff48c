"""Keeps the user's PYTHONPATH from replacing the modules that servecheck imports.

With `PYTHONPATH=.`, a `random.py` or `pytest.py` in the working folder would be imported instead of the real module.
This file runs before that is prevented, so it imports only `os`, which Python has loaded already.
"""

import os

_INSTALL_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def split_python_path() -> tuple[list[str], list[str]]:
    """The folders on PYTHONPATH in two lists: those with installed packages, and those with the user's own code.

    servecheck needs the first kind where it was installed by `pip install --target`, Nix or Spack.
    """
    value = os.environ.get("PYTHONPATH", "")
    folders = [os.path.abspath(entry) for entry in value.split(os.pathsep)] if value else []
    installed = [folder for folder in folders if folder == _INSTALL_FOLDER or _has_installed_packages(folder)]
    return installed, [folder for folder in folders if folder not in installed]


def _has_installed_packages(folder: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    except OSError:
        return False
