"""The idle ceiling's thread and settings, and the limit beside other ranks."""

import os
import sys
import warnings
from pathlib import Path

import pinhold
import pinhold.torch
import pytest
from support import MIB, eventually, filled, in_a_fork, isolated, proc_bytes, run


def has_release_thread():
    """`cat` goes on past a thread that has just ended."""
    return "pinhold-release" in run("cat", *Path(f"/proc/{os.getpid()}/task").glob("*/comm")).stdout


def test_unloading_lowers_resident_memory_with_no_further_call():
    host = pinhold.HostAllocator(max_idle="32MiB")
    kept, model = filled(host, 16 * MIB, 1), [filled(host, 16 * MIB, 2) for _ in range(16)]
    loaded = proc_bytes("/proc/self/status", "RssShmem")
    model.clear()
    assert eventually(lambda: loaded - proc_bytes("/proc/self/status", "RssShmem") >= 224 * MIB)
    assert eventually(lambda: host.stats().reserved_bytes <= 48 * MIB)
    assert set(kept.tobytes()) == {1}


@isolated(PINHOLD_HOST_MAX_IDLE="4 MiB", PINHOLD_BACKEND="cpu")
def test_the_thread_runs_only_while_there_could_be_work():
    host = pinhold.host()
    host.allocate("2MiB")
    assert (host.max_idle, has_release_thread()) == (4 * MIB, False)

    def unload():
        buffer = host.allocate("64MiB")
        assert eventually(has_release_thread)
        buffer.free()
        assert eventually(lambda: not has_release_thread())
        assert host.stats().reserved_bytes <= 4 * MIB

    unload()
    _busy = host.allocate("64MiB")
    in_a_fork(unload)


@isolated(PINHOLD_HOST_MAX_IDLE="1G")
def test_install_changes_the_ceiling_only_if_it_is_given():
    for settings, expected in [({}, 1024 * MIB), ({"max_idle": 0}, 0), ({"limit": "1G"}, 0)]:
        pinhold.torch.install(**settings)
        assert pinhold.host().max_idle == expected
    pinhold.torch.install(max_idle="none")
    assert pinhold.host().max_idle is None


def test_a_ceiling_can_be_set_later_and_a_bad_one_is_named(simulated):
    simulated.allocate("8MiB")
    with pytest.raises(ValueError, match="max_idle is 'some'"):
        simulated.max_idle = "some"
    simulated.max_idle = 0
    assert eventually(lambda: simulated.stats().reserved_bytes == 0)
    done = run(sys.executable, "-c", "import pinhold; pinhold.host()", PINHOLD_HOST_MAX_IDLE="-1")
    assert "PINHOLD_HOST_MAX_IDLE is '-1'" in done.stderr


@isolated(LOCAL_WORLD_SIZE=4, PINHOLD_HOST_LIMIT="25%")
def test_limits_that_add_up_to_more_than_the_machine_warn_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        host = pinhold.host()
        assert not caught
        host.limit = "26%"
        pinhold.HostAllocator("90%")
    (warning,) = caught
    assert "LOCAL_WORLD_SIZE is 4" in str(warning.message)


@pytest.mark.parametrize(("ranks", "warnings"), [("8", 1), ("1", 0), ("many", 0)])
def test_pinhold_run_warns_in_the_program_alone(ranks, warnings):
    words = ["run", "--limit=50%", "--", sys.executable, "-c", "import pinhold; pinhold.host()"]
    done = run(sys.executable, "-m", "pinhold", *words, LOCAL_WORLD_SIZE=ranks)
    assert (done.returncode, done.stderr.count("LOCAL_WORLD_SIZE is")) == (0, warnings)
