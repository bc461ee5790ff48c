"""The folder that a bundle is recorded into, and who may read its files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from servecheck.reference.errors import UsageError
from servecheck.reference.files import is_private, naming_full_disk

_FILE_SYSTEM_ENTRY = "lost+found"
"""A freshly made ext4 volume has this folder, and is empty all the same."""


@contextlib.contextmanager
def staged_bundle(directory: Path, prompt: Path) -> Iterator[Path]:
    """Yield a hidden folder inside `directory`. Its files move up into `directory` if the block succeeds.

    `directory` itself is never replaced, since it may be a mount point or a shell's working directory. The bundle
    contains the prompt, so only its owner may read it unless everybody could read the prompt.
    """
    existed, private = directory.exists(), is_private(prompt, directory)
    if existed and any(entry.name != _FILE_SYSTEM_ENTRY for entry in directory.iterdir()):
        raise UsageError(f"{directory}: not empty; a bundle needs a new or empty folder")
    directory.mkdir(0o700 if private else 0o777, exist_ok=True)
    try:
        with naming_full_disk(directory), tempfile.TemporaryDirectory(prefix=".recording-", dir=directory) as staged:
            yield Path(staged)
            for file in list(Path(staged).iterdir()):
                if private:
                    file.chmod(0o600)
                file.rename(directory / file.name)
    except BaseException:
        if not existed:
            with contextlib.suppress(OSError):
                directory.rmdir()
        raise
