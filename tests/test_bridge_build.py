"""Building the bridge, and refusing to."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from pinhold.torch import _build
from support import output_of, run

INSTALL = "import pinhold.torch; print(pinhold.torch.install())"
REFUSED = """
import pinhold, pinhold.torch
assert pinhold.torch.install(required=False, limit="1GiB") is False
assert not pinhold.torch.status().installed and pinhold.host().limit is None
pinhold.torch.install()
"""


def refusal(prelude="", **variables):
    done = run(sys.executable, "-c", prelude + REFUSED, **variables)
    assert "\npinhold.PinholdError: " in done.stderr, done.stderr
    return done.stderr.rpartition("pinhold.PinholdError: ")[2]


def test_ranks_share_one_build_which_then_needs_no_compiler(tmp_path):
    compiler, log, cache = tmp_path / "my c++", tmp_path / "log", tmp_path / "a cache"
    compiler.write_text(f'#!/bin/sh\necho >> {log}\nexec c++ "$@"\n')
    compiler.chmod(0o755)

    def install(cxx):
        return output_of(sys.executable, "-c", INSTALL, PINHOLD_CACHE_DIR=cache, CXX=cxx)

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(install, [f"'{compiler}'"] * 3)) == ["True"] * 3
    assert install("no-such-compiler") == "True"
    assert log.read_text() == "\n"

    (library,) = cache.glob("*.so")
    library.write_text("damaged")
    assert install("c++") == "True"


def test_a_cache_that_cannot_be_written_costs_only_time():
    assert output_of(sys.executable, "-c", INSTALL, PINHOLD_CACHE_DIR="/dev/null/cache") == "True"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CXX": "", "PATH": ""}, "no C++ compiler was found"),
        ({"CXX": "no-such-compiler"}, "'no-such-compiler' that CXX names was not found"),
        ({"CXX": "c++ -fno-such-flag"}, "no-such-flag"),
    ],
)
def test_a_missing_or_failing_compiler_is_named(tmp_path, variables, cause):
    assert cause in refusal(PINHOLD_CACHE_DIR=tmp_path, **variables)
    assert not list(tmp_path.glob("*.so"))


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [
        ("import torch; torch.__version__ = '2.9.1+cu128'", "2.9.1+cu128 is not supported"),
        ("import torch; torch.version.cuda = None", "built without CUDA"),
        ("import sys; sys.modules['torch'] = None", "torch cannot be imported"),
    ],
)
def test_a_torch_that_cannot_be_served_is_named(prelude, cause):
    assert cause in refusal(prelude)


def test_another_torch_gets_another_bridge():
    torch = _build.find_torch()
    builds = [torch, replace(torch, commit="0"), replace(torch, version="2.12.0")]
    assert len({_build._fingerprint(_build.BRIDGE, build) for build in builds}) == 3


@pytest.mark.parametrize("source", [_build.BRIDGE, _build.DEVICE_BRIDGE, _build.SYMMETRIC_BRIDGE])
def test_the_bridges_compile_against_the_newest_torch(source):
    if not (folder := os.environ.get("PINHOLD_TEST_NEWEST_TORCH")):
        pytest.skip("`make test` fetches the headers")
    flags = replace(_build.find_torch(), folder=Path(folder)).compile_flags()
    strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    done = run(
        *_build.find_compiler(), *flags, *strict, "-idirafter", _build.find_cuda_headers(), source
    )
    assert (done.returncode, done.stderr) == (0, "")
