"""`pinhold build-bridge`: builds the bridges ahead, for machines with no compiler."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pinhold import _settings
from pinhold._errors import PinholdError
from pinhold.torch._bridges import DEVICE, bridges_for, label, library_name, needs_cuda_headers
from pinhold.torch._build import build, find_compiler, find_cuda_headers
from pinhold.torch._compat import find_torch


def main(out: str) -> None:
    folder = Path(os.path.expanduser(out)).absolute()
    torch = find_torch()
    sources = bridges_for(torch)
    find_compiler()
    try:
        find_cuda_headers()
    except PinholdError as error:
        if DEVICE not in sources:
            raise
        sources.remove(DEVICE)
        print(f"pinhold build-bridge: device=True will not work: {error}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)

    def build_one(source: Path) -> Path:
        target = folder / library_name(source, torch)
        library = build(source, torch, target, needs_cuda_headers(source, torch))
        library.with_suffix(".txt").write_text(f"{label(torch)}\n")
        return library

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as compilers:
        for library in compilers.map(build_one, sources):
            print(library)
    print(f"These are for {label(torch)}. Use them with {_settings.BRIDGE_DIR}={folder}")
