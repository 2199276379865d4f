"""Building the bridge, and refusing to."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pinhold.torch import _bridges
from pinhold.torch._compat import find_torch
from support import PINHOLD, output_of, run

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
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


def test_only_a_terminal_is_told_of_the_compiling(tmp_path):
    command, variables = (sys.executable, "-c", INSTALL), {"PINHOLD_CACHE_DIR": str(tmp_path)}
    assert "compiling" not in run(*command, CXX="false", **variables).stderr
    screen, terminal = os.openpty()
    subprocess.run(command, stderr=terminal, env=os.environ | variables | {"CXX": "false"})
    assert os.read(screen, 4096).startswith(b"pinhold: compiling for torch 2.")
    os.close(screen), os.close(terminal)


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
        ("import torch; torch.__version__ = '2.7.1+cu126'", "2.7.1+cu126 is not supported"),
        ("import torch; torch.version.cuda = None", "built without CUDA"),
        ("import sys; sys.modules['torch'] = None", "torch cannot be imported"),
    ],
)
def test_a_torch_that_cannot_be_served_is_named(prelude, cause):
    assert cause in refusal(prelude)


@pytest.mark.parametrize("kind", ["host", "device", "symmetric"])
def test_a_bridge_refuses_a_table_from_another_header(kind):
    code = f"""
import ctypes, torch
from pinhold import _native
from pinhold.torch import _bridges
version = ctypes.c_uint32.from_address(_native.symmetric_table(1.0)).value
install = _bridges.load_bridge(_bridges.{kind.upper()}).pinhold_install_{kind}
install.restype = ctypes.c_char_p
print(install(ctypes.byref(ctypes.c_uint32(version ^ 1))).decode())
"""
    assert "from different versions" in output_of(sys.executable, "-c", code)


def test_another_torch_gets_another_bridge():
    torch = find_torch()
    builds = [torch, torch._replace(commit="0"), torch._replace(version="2.12.0")]
    assert len({_bridges.library_name(_bridges.HOST, build) for build in builds}) == 3


@pytest.fixture(scope="module")
def prebuilt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prebuilt")
    compiler = folder / "unoptimized"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    output_of(*PINHOLD, "build-bridge", "--out", folder / "a/b c", CXX=compiler, **NO_GPU)
    return folder / "a/b c"


def test_prebuilt_bridges_need_no_compiler_and_write_nothing(prebuilt, standin_gpus, tmp_path):
    code = (
        "import pinhold.torch as t; t.install(device=True, symmetric=True); "
        "print(t.status().installed, t.status().device, t.status().symmetric)"
    )
    before = {path: path.stat().st_mtime_ns for path in [prebuilt, *prebuilt.iterdir()]}
    bare = {"PATH": "", "CXX": "", "PINHOLD_CACHE_DIR": "", "XDG_CACHE_HOME": "", **standin_gpus}
    for home in (tmp_path, "/dev/null/none"):
        variables = bare | {"HOME": home, "TMPDIR": tmp_path, "PINHOLD_BRIDGE_DIR": prebuilt}
        assert output_of(sys.executable, "-c", code, **variables) == "True True True"
    assert before == {path: path.stat().st_mtime_ns for path in [prebuilt, *prebuilt.iterdir()]}
    assert not list(tmp_path.iterdir())


def test_the_wheels_bridges_serve_only_the_build_that_they_are_for(prebuilt, tmp_path):
    prelude = (
        "import pathlib, pinhold.torch._bridges as bridges, torch\n"
        f"bridges.PACKAGED = pathlib.Path({str(prebuilt)!r})\n"
    )
    bare = {"PATH": "", "CXX": "", "PINHOLD_CACHE_DIR": tmp_path}
    assert output_of(sys.executable, "-c", prelude + INSTALL, **bare) == "True"
    assert not list(tmp_path.iterdir())
    other_build = f"{prelude}torch.version.git_version = 'another'"
    assert "no C++ compiler was found" in refusal(other_build, **bare)


def test_a_bridge_for_another_torch_is_refused_by_name_and_never_loaded(prebuilt):
    prelude = (
        "import atexit, sys, torch; torch.__version__ = '2.12.1+cu130'; atexit.register(lambda: "
        "print('loaded:', 'host_allocator' in open('/proc/self/maps').read(), file=sys.stderr))"
    )
    said = refusal(prelude, PINHOLD_BRIDGE_DIR=prebuilt)
    assert f"was built for torch {find_torch().version} " in said
    assert "this is torch 2.12.1+cu130 " in said
    assert "loaded: False" in said


def test_a_folder_with_no_usable_bridge_is_named_and_nothing_is_compiled(prebuilt, tmp_path):
    assert "there is no such folder" in refusal(PINHOLD_BRIDGE_DIR=tmp_path / "none")
    assert "it has no host_allocator for torch" in refusal(PINHOLD_BRIDGE_DIR=tmp_path)
    (library,) = prebuilt.glob("host_allocator*.so")
    (tmp_path / library.name).write_text("damaged")
    assert "cannot be loaded" in refusal(PINHOLD_BRIDGE_DIR=tmp_path)


@pytest.mark.parametrize(
    ("out", "variables", "cause"),
    [("/dev/null/out", {}, "Not a directory"), ("out", {"CXX": "c++ -fnonsense"}, "nonsense")],
)
def test_build_bridge_names_its_failure(tmp_path, out, variables, cause):
    done = run(*PINHOLD, "build-bridge", "--out", tmp_path / out, **variables)
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert not list(tmp_path.glob("out/*"))
