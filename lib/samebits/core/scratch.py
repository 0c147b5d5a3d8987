"""Temporary folders that are removed however their process ends, even by SIGKILL."""

from __future__ import annotations

import getpass
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# `read` fails once every process that holds the other end of the pipe has ended. The shell goes to the background, so
# that it is nobody's child: Ray and CI systems kill a process together with its children.
_REMOVER = 'trap "" HUP INT TERM; exec 3<&0; { read -r line <&3 || { chmod -R u+rwX "$0"; rm -rf "$0"; }; } &'
_held_pipes: set[int] = set()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a new temporary folder. If this process dies, a small shell that outlives it removes the folder."""
    folder = tempfile.TemporaryDirectory(prefix="samebits-", ignore_cleanup_errors=True)
    watched, held = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _REMOVER, folder.name],
        stdin=watched, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True,
    )  # fmt: skip
    os.close(watched)
    _held_pipes.add(held)
    try:
        yield Path(folder.name)
    finally:
        folder.cleanup()
        with suppress(BrokenPipeError):
            os.write(held, b"removed\n")
        _held_pipes.remove(held)
        os.close(held)


def held_pipes() -> list[int]:
    """Returns the descriptors that a child must inherit if this process's scratch folders are to outlast it."""
    return list(_held_pipes)


def make_child_tmpdir(folder: Path) -> dict[str, str]:
    """Makes `folder` a child's temporary folder, and returns the variables that say so.

    Compilers cache in the temporary folder, under the user's name. Links keep those caches where they are.
    """
    folder.mkdir()
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"  # as torch names a user who has no name
    inductor, others = (Path(tempfile.gettempdir(), name) for name in (f"torchinductor_{user}", user))
    with suppress(OSError):
        inductor.mkdir(exist_ok=True)
    for cache in filter(Path.is_dir, (inductor, others)):
        (folder / cache.name).symlink_to(cache.resolve())
    # Inductor stores absolute paths in its cache, and one that led through the link would not last.
    stable = os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(inductor.resolve()))
    return {"TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": stable}
