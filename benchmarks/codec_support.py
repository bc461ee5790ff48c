"""What the two codec benchmarks share."""

import argparse
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def baseline_parser(description: str | None, *, required: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--baseline", type=load, required=required, metavar="PATH", help="dspk_codec.py")
    parser.add_argument("--pp3q-baseline", type=load, required=required, metavar="PATH", help="pp3q_codec.py")
    return parser


def load(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"baseline_{Path(path).stem}", path)
    if not Path(path).is_file() or spec is None or spec.loader is None:
        raise argparse.ArgumentTypeError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode = True
    spec.loader.exec_module(module)
    return module
