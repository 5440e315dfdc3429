"""The `rankgroup` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from .horovod.install import VERSION, InstallError, install


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        install(cache=arguments.cache_dir, jobs=arguments.jobs, rebuild=arguments.rebuild)
    except (InstallError, OSError) as error:
        print(f"rankgroup install-horovod: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rankgroup", description="Tools for the rankgroup library.")
    parser.add_argument("--version", action="version", version=f"rankgroup {version('rankgroup')}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = f"build Horovod {VERSION} against the installed torch, and install it"
    horovod = commands.add_parser("install-horovod", help=summary, description=summary)
    horovod.add_argument(
        "--cache-dir", type=Path, help="where wheels and logs are kept (default: ~/.cache/rankgroup/horovod)"
    )
    horovod.add_argument("--jobs", type=_positive, help="compilers run at once (default: one a core, up to 8)")
    horovod.add_argument("--rebuild", action="store_true", help="build even if a cached wheel fits")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
