import json
import os

import pinhold
import pytest
from pinhold import _doctor, _machine, _native
from support import MIB, PINHOLD, output_of, run

GVISOR = "#1 SMP Sun Jan 10 15:06:54 PST 2016"


def machine(release="6.8.0-45-generic", version="#45-Ubuntu SMP", **facts):
    return _machine.Machine(os.uname_result(("Linux", "", release, version, "x86_64")), **facts)


def gpu_info(name, **traits):
    usual = {"can_register": True, "is_integrated": False, "uses_host_page_tables": False}
    return {"name": name, "numa_node": None} | usual | traits


def findings(report):
    return {row["topic"]: row for row in json.loads(report)["findings"]}


def test_doctor_passes_a_sound_machine():
    report = output_of(*PINHOLD, "doctor")
    for topic in ("driver", "limits", "huge pages", "torch", "compiler", "bridge"):
        assert f" {topic} " in report


def test_doctor_gives_a_mend_for_each_problem(tmp_path):
    faults = {"PINHOLD_HOST_LIMIT": "lots", "PINHOLD_CACHE_DIR": tmp_path, "CXX": "", "PATH": ""}
    done = run(*PINHOLD, "doctor", CUDA_VISIBLE_DEVICES="", **faults)
    assert (done.returncode, done.stderr) == (1, "")
    for mend in ("text like '8GiB'", "install g++", "Check nvidia-smi"):
        assert mend in done.stdout


def test_doctor_refuses_the_variables_that_install_would():
    done = run(*PINHOLD, "doctor", PINHOLD_DEVICE="maybe")
    assert (done.returncode, "PINHOLD_DEVICE is 'maybe'" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (machine(gpus=[gpu_info("H200")]), {}),
        (machine("4.4.0", GVISOR), {"sandbox": "gVisor"}),
        (machine("4.19.0-gvisor"), {"sandbox": "ulimit -n"}),
        (machine("5.15.167.4-microsoft-standard-WSL2"), {"wsl": "RDMA flag"}),
        (machine(cgroup_limit=512 * MIB), {"container": "512.00 MiB"}),
        (machine(zfs_arc=0), {"zfs": "shrink by 0 B"}),
        (
            machine(gpus=[gpu_info("L4"), *[gpu_info("GH200", uses_host_page_tables=True)] * 2]),
            {"page tables": "GH200: "},
        ),
        (
            machine(gpus=[gpu_info("GB10", is_integrated=True, uses_host_page_tables=True)]),
            {"integrated": "page cache", "page tables": "mlock"},
        ),
    ],
)
def test_a_machine_is_told_of_its_own_traits_and_no_others(facts, expected):
    told = dict(_machine.describe(facts))
    assert facts.uname.release in told.pop("system")
    assert told.keys() == expected.keys()
    assert [told[topic].count(words) for topic, words in expected.items()] == [1] * len(told)


def test_the_drivers_survey_reaches_the_report(monkeypatch):
    gpus = [gpu_info("GB10", is_integrated=True, numa_node=0), gpu_info("K80", can_register=False)]
    monkeypatch.setattr(_native, "survey", lambda: ("13.0", gpus))
    level, text = _doctor.driver()
    assert (level, text.split(". ")[0]) == ("warning", "CUDA 13.0: GB10 (NUMA node 0), K80")
    assert dict(_machine.describe(_machine.read()))["integrated"].startswith("GB10: ")


def test_json_has_the_findings_of_the_text_and_the_releases():
    import torch

    report, lines = output_of(*PINHOLD, "doctor", "--json"), output_of(*PINHOLD, "doctor")
    assert json.loads(report)["version"] == pinhold.__version__
    rows = findings(report)
    for line, (topic, row) in zip(lines.splitlines(), rows.items(), strict=True):
        # What is available changes between two runs.
        text = "" if topic in ("memory", "zfs") else row["text"]
        assert line.startswith(f"{row['level']:8} {topic:11} {text}")
    assert rows["torch"]["text"].startswith(torch.__version__)
    assert rows["nccl"]["text"].startswith("{}.{}.{}. ".format(*torch.cuda.nccl.version()))


def test_json_is_whole_with_no_torch_and_a_bad_setting(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('it is absent')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = run(*PINHOLD, "doctor", "--json", PYTHONPATH=path)
    rows = findings(done.stdout)
    assert (done.returncode, rows["torch"]["level"], "nccl" in rows) == (0, "warning", False)
    done = run(*PINHOLD, "doctor", "--json", PYTHONPATH=path, PINHOLD_BACKEND="gpu")
    assert (done.returncode, findings(done.stdout)["settings"]["level"]) == (1, "error")
