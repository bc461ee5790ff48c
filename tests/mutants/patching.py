"""Faulty implementations are correct ones with a piece of their source replaced."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace


def patched(source, old, new):
    """`old` must stand exactly once. A tuple for `new` gives lines, each indented as `old` is."""
    if (count := source.count(old)) != 1:
        raise LookupError(f"{old!r} stands {count} times in the source")
    if isinstance(new, tuple):
        indent = source[: source.index(old)].rpartition("\n")[2]
        new = f"\n{indent}".join(new)
    return source.replace(old, new)


def write_patched(folder, paths, edits):
    """Copy each file of `{name: path}` into the folder. Each edit's `old` must stand once in them all."""
    joined = "\0".join(path.read_text() for path in paths.values())  # no source holds a NUL
    for edit in edits:
        joined = patched(joined, edit.old, edit.new)
    for name, source in zip(paths, joined.split("\0"), strict=True):
        compile(source, name, "exec")  # or a typing error would count as a fault that was caught
        (folder / name).write_text(source)


def import_patched(sources):
    """From now on, import each module of `{name: (path, source)}` from that source."""
    if loaded := sources.keys() & sys.modules.keys():
        raise ImportError(f"too late to patch {loaded}")

    def find_spec(name, *_):
        if name not in sources:
            return None
        path, source = sources[name]
        loader = SourceFileLoader(name, str(path))
        loader.get_code = lambda _: compile(source, str(path), "exec")
        return importlib.util.spec_from_file_location(name, path, loader=loader)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
