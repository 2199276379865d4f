"""The table of torch's releases, and the bridges against the release that is installed."""

import re
import sys

import pinhold
import pinhold.torch
import pytest
from pinhold.torch import _bridges, _build, _compat
from pinhold.torch._compat import find_torch
from support import ROOT, isolated, output_of, run

# The virtual methods of torch's classes that a bridge inherits, by the reason why it may.
SAFE_TO_INHERIT = {
    "torch's own allocators inherit it too": "is_simple_data_ptr getMemoryInfo release_resources "
    "incref_pyobject decref_pyobject try_incref_pyobject",
    "it calls the overload that the bridge has": "recordStream",
    "a stack of pinhold's has no forward pass": "gatherForwardTraceback",
    "only NVSHMEM's operators call it": "get_rank_to_global_rank get_rank_to_global_rank_dev",
}
# A pinned block's context is not its address, and it belongs to no stream.
SAFE_FOR_THE_HOST = "raw_deleter allocation_stream_info"


@pytest.mark.parametrize("source", _bridges.bridges_for(find_torch()), ids=lambda path: path.stem)
def test_a_bridge_overrides_each_virtual_method_or_may_inherit_it(source, tmp_path):
    flags = [*_build.compile_flags(find_torch()), "-idirafter", _build.find_cuda_headers()]
    flags += ["-fsyntax-only", "-Wall", "-Wextra", "-Werror", f"-fdump-lang-class={tmp_path}/dump"]
    output_of("g++", *flags, source)
    tables = re.findall(
        r"^Vtable for pinhold::.*?\n\n", (tmp_path / "dump").read_text(), re.M | re.S
    )
    concrete = "".join(table for table in tables if "__cxa_pure_virtual" not in table)
    methods = re.findall(r"\.\.\.\)\)([\w:{}]+)::(\w+)$", concrete, re.M)
    inherited = {name for owner, name in methods if not owner.startswith("pinhold::")}
    safe = " ".join([*SAFE_TO_INHERIT.values(), SAFE_FOR_THE_HOST * (source == _bridges.HOST)])
    assert len(methods) > len(inherited) > 0
    assert inherited - set(safe.split()) == set()


def test_compat_h_alone_looks_at_torchs_version_and_names_each_difference():
    files = {path.name: path.read_text() for path in _bridges.HOST.parent.iterdir()}
    named = re.findall(r"^#define (PINHOLD_HAS_\w+)", files.pop("compat.h"), re.M)
    others = "".join(files.values())
    assert re.findall(r"TORCH_VERSION\w*|TORCH_ABI_VERSION|PINHOLD_SINCE", others) == []
    # The preprocessor takes a misspelt name for 0.
    conditions = re.findall(r"^\s*#\s*(?:if|elif)\w* !?(.*)", others, re.M)
    assert set(conditions) <= set(named) == set(re.findall(r"PINHOLD_HAS_\w+", others))


def test_the_docs_and_the_development_tools_name_the_tables_releases():
    manual = (ROOT / "docs/reference.md").read_text()
    rows = re.findall(r"^\| torch (2\.\d+)(?: to (2\.\d+))? ", manual, re.M)
    spans = [(_compat.series(first)[1], _compat.series(last or first)[1]) for first, last in rows]
    named = {(2, minor) for first, last in spans for minor in range(first, last + 1)}
    assert named == set(map(_compat.series, _compat.RELEASES))
    assert (
        re.search(r"torch==(.*)", (ROOT / "requirements-dev.txt").read_text())[1]
        in _compat.RELEASES
    )


@pytest.mark.parametrize(("version", "warnings"), [("2.99.0a0+git", 1), (_compat.RELEASES[-1], 0)])
def test_a_torch_that_is_newer_than_the_table_gets_one_warning(version, warnings):
    code = f"""
import pinhold.torch, pinhold.torch._install as module
found = module.find_torch()._replace(version={version!r})
module.find_torch = lambda: found
assert pinhold.torch.install() and pinhold.torch.install(limit="1GiB")
"""
    done = run(sys.executable, "-W", "always", "-c", code)
    assert (done.returncode, done.stderr.count(f"torch {version} is newer")) == (0, warnings)


@isolated()
def test_an_old_torch_is_refused_device_memory_and_keeps_host_only_mode():
    import torch

    real = torch.__version__
    torch.__version__ = real if _compat.is_host_only(real) else "2.10.0+cu128"
    for request in (
        lambda: pinhold.torch.install(device=True),
        lambda: pinhold.torch.install(symmetric=True),
        lambda: pinhold.torch.mem_pool("kv"),
    ):
        with pytest.raises(pinhold.PinholdError, match=r"host-only mode alone.* 2\.11\.0 or later"):
            request()
        assert not pinhold.torch.status().installed
    torch.__version__ = real
    assert pinhold.torch.install()
