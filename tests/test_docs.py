"""The snippets and links in the docs, and that they leave out no public name."""

import ctypes
import gzip
import importlib.util
import inspect
import os
import re
import shlex
import sys
from pathlib import Path

import pinhold.cupy
import pinhold.testing
import pinhold.torch
import pytest
from pinhold import symm
from ranks import gloo, nccl, on_ranks, values
from support import PINHOLD, ROOT, output_of, run

PAGES = {path.stem: path for path in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]}
ONE_RANK = (
    "import os; os.environ.update(RANK='0', WORLD_SIZE='1', MASTER_ADDR='127.0.0.1', "
    "MASTER_PORT='0', NCCL_SOCKET_IFNAME='lo')"
)

# What is true after each example, and what it takes for granted.
ANYWHERE = {
    ("reference", 1): ("host.stats().requested_bytes == batch.nbytes", ""),
    ("reference", 4): ("host.stats().held_bytes == 0", ""),
}
ON_A_GPU = {
    ("out-of-memory", 0): ("torch.cuda.get_allocator_backend() == 'pinhold'", "import torch"),
    ("pinned-memory", 0): ("weight.cpu().equal(model.weight)", ""),
    ("reference", 0): ("not bucket.any().item()", ONE_RANK),
    ("taking-turns", 0): ("weights.all() and not cache.any()", ""),
}
HOLD, SYMMETRIC = ("reference", 2), ("reference", 3)

SNAPSHOT = """
import pinhold
pinhold.record_history()
batch = pinhold.host().allocate("4MiB")
pinhold.dump_snapshot("snapshot.pickle")
"""
# It stands for the user's program, and knows pinhold only to say what it has been given.
PROGRAM = """
import sys, torch, pinhold.torch
status, host = pinhold.torch.status(), pinhold.host()
host.allocate(1)
has = {"host": status.installed, "device": status.device, "limit": host.limit}
sys.stdout.write(f"ran with {' '.join(filter(has.get, has))} and {sys.argv[1:]}\\n")
"""
# What each command prints, among other things.
COMMANDS = {
    "pinhold doctor": r"ok +bridge",
    "pinhold run train.py": r"ran with host and \[\]",
    "pinhold run --device train.py": r"ran with host device and \[\]",
    "pinhold run --device --spill 8GiB train.py": r"ran with host device and \[\]",
    "pinhold run --limit 25% train.py --epochs 3": r"ran with host limit and \['--epochs', '3'\]",
    "pinhold run -m my_package.serve": r"ran with host and \[\]",
    "pinhold run --report -- torchrun --standalone --nproc-per-node 2 train.py": (
        r"(?s)(ran with host.*){2}pinhold \(rank 1, "
    ),
    "srun pinhold run --device --report train.py": r"(?s)ran with host device.*pinhold \(rank 3, ",
    "pinhold replay snapshot.pickle": r"device 0 \(host\) +4.00 MiB",
    "pinhold replay snapshot.pickle --capacity 80GiB": r"device 0 \(host\) +4.00 MiB",
    "pinhold top": r"reserved|No process",
    "pinhold top --once": r"reserved|No process",
    "pinhold top --json": r"^\[",
    "pinhold replay snapshot.pickle.gz --json --device 0": r'"peak_live_bytes": 4194304',
}
PLOT = "pinhold replay snapshot.pickle --plot out.png"
TRACES = (
    "STANDIN_GIB=200 python tests/standin python benches/device_traces.py "
    "--peers native expandable pinhold --scales 0.3 1 2"
)
PREBUILT = ["pinhold build-bridge --out bridges", "export PINHOLD_BRIDGE_DIR=$PWD/bridges"]
# It copies from the cache, which saves a minute. test_bridge_build.py uses a real one.
COMPILER = """
import os, pathlib, shutil, sys
from pinhold.torch._bridges import load_bridge
del os.environ["CXX"]
(source,) = [pathlib.Path(word) for word in sys.argv if word.endswith(".cpp")]
shutil.copy(load_bridge(source)._name, sys.argv[-1])
"""


def snippets(page):
    """The language and text of each fenced block."""
    blocks = re.findall(r"^ *(```+|~~~+)(.*?)\n(.*?)^ *\1", PAGES[page].read_text(), re.S | re.M)
    return [(language, text) for _, language, text in blocks]


def examples(page, language="python"):
    return [text for kind, text in snippets(page) if kind == language]


def shell_lines():
    lines = [line for page in PAGES for text in examples(page, "sh") for line in text.splitlines()]
    return {re.sub(r"(^|\s+)#.*", "", line) for line in lines} - {""}


def run_example(page, number):
    names = {}
    exec(examples(page)[number], names)
    return names


def test_every_example_has_a_test():
    found = {(page, number) for page in PAGES for number in range(len(examples(page)))}
    assert found == {*ANYWHERE, *ON_A_GPU, HOLD, SYMMETRIC}
    assert {TRACES, *PREBUILT} <= shell_lines()
    # A `console` block is generated, and a `text` block is a diagram.
    kinds = {kind for page in PAGES for kind, _ in snippets(page)}
    assert kinds <= {"python", "sh", "c", "console", "text"}


@pytest.mark.parametrize(
    ("page", "number"),
    [*ANYWHERE, *(pytest.param(*key, marks=pytest.mark.kernels) for key in ON_A_GPU)],
)
def test_an_example_runs_as_a_program(page, number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check, prelude = (ANYWHERE | ON_A_GPU)[page, number]
    code = f"{prelude}\n{examples(page)[number]}assert {check}; print('checked')"
    assert "checked" in output_of(sys.executable, "-c", code)


@pytest.mark.kernels
@on_ranks(3)
def test_the_examples_give_the_right_results(rank, size, folder):
    gloo(rank, size, folder)
    names = run_example(*SYMMETRIC)
    assert (values(names["total"]), values(names["x"].grad)) == ({0 + 1 + 2}, {2})


@pytest.mark.kernels
@on_ranks(2)
def test_the_example_of_a_hold_gives_the_right_result(rank, size, folder):
    pinhold.torch.install(device=True)
    nccl(rank, size, folder / "nccl")
    assert values(run_example(*HOLD)["whole"]) == {1}


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs lines in a folder that has the files which the docs name."""
    monkeypatch.chdir(tmp_path)
    for folder in ("bin", "my_package"):
        (tmp_path / folder).mkdir()
    for file in ("train.py", "my_package/serve.py"):
        (tmp_path / file).write_text(PROGRAM)
    output_of(sys.executable, "-c", SNAPSHOT)
    snapshot = (tmp_path / "snapshot.pickle").read_bytes()
    (tmp_path / "snapshot.pickle.gz").write_bytes(gzip.compress(snapshot))
    monkeypatch.syspath_prepend(ROOT / "benches")
    importlib.import_module("transcripts").write_commands(tmp_path / "bin")
    (tmp_path / "bin/srun").write_text('#!/bin/sh\nSLURM_PROCID=3 exec "$@"\n')
    (tmp_path / "bin/srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    return lambda *lines, **variables: run("sh", "-ec", "\n".join(lines), **variables)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_does_what_the_manual_says(shell, line):
    done = shell(line)
    said = done.stdout + done.stderr
    assert (done.returncode, bool(re.search(COMMANDS[line], said))) == (0, True), said


def test_the_plot_is_drawn_or_names_what_it_needs(shell, tmp_path):
    done = shell(PLOT)
    if importlib.util.find_spec("matplotlib"):
        assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG"), done.stderr
    else:
        assert "pip install 'pinhold[plot]'" in done.stderr


def test_the_bridges_that_are_built_ahead_are_the_ones_in_use(shell, tmp_path):
    (tmp_path / "compiler.py").write_text(COMPILER)
    done = shell(*PREBUILT, "pinhold doctor", CXX=shlex.join([sys.executable, "compiler.py"]))
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"^ok .*/bridges/\w+_allocator-", done.stdout, re.M)) == 3


def test_a_trace_replays_on_each_allocator(shell):
    done = shell(f"cd {shlex.quote(str(ROOT))}", f"{TRACES} -- benches/traces/offload-0.xz")
    rows = re.findall(r"^\| offload-0.*\(%\)(?: \| [\d.]+){3} \|$", done.stdout, re.M)
    assert len(rows) == 3, done.stdout + done.stderr


@pytest.mark.parametrize("line", sorted(shell_lines() - {*COMMANDS, PLOT, TRACES, *PREBUILT}))
def test_a_line_that_builds_or_needs_a_gpu_host_names_what_exists(line):
    def text(path):
        return (ROOT / path).read_text()

    match line.split():
        case ["make", target]:
            assert re.search(rf"^{target}:", text("Makefile"), re.M)
        case ["pip", "install", "."]:
            # For that URL, pip clones the repository and installs the folder.
            assert '"git+file://$work/source"' in text("scripts/check-install")
        case ["UPDATE_ABI=1", "cargo", "test", "-p", package]:
            assert f'name = "{package}"' in text("rust/checks/Cargo.toml")
            assert '"UPDATE_ABI"' in text("rust/checks/tests/header.rs")
        case ["PINHOLD_MEMORY_SAVER=1", "pinhold", "run", "--device", "-m" | "--", engine, *_]:
            # `make test-engines` runs the plugins, and no test serves a model.
            assert engine.partition(".")[0] in text("scripts/releases.py")
        case ["tar", "xzf", archive]:
            script = text("scripts/make-gpu-bundle")
            assert f"bundle=dist/{archive.removesuffix('.tar.gz')}\n" in script
            assert '--gzip --file "$bundle.tar.gz"' in script
        case ["gpu-bundle/run", mode, *words]:
            arms = re.findall(r"^([\w |-]+)\)(.*?);;", text("scripts/run-gpu-bundle"), re.S | re.M)
            chosen = [body for labels, body in arms if mode in labels.split(" | ")]
            assert chosen
            if words:
                (benchmark,) = re.findall(r"benches/\w+\.py", "".join(chosen))
                usage = output_of(sys.executable, ROOT / benchmark, "--help")
                assert set(words) <= set(re.findall(r"[\w-]+", usage))
        case _:
            pytest.fail("no test knows this line: add it to COMMANDS, or a case here")


def test_the_c_declarations_are_of_symbols_that_the_library_exports():
    library = ctypes.CDLL(pinhold.torch.library_path())
    lines = [line for page in PAGES for text in examples(page, "c") for line in text.splitlines()]
    assert lines
    for line in lines:
        assert hasattr(library, re.fullmatch(r"void\*? (\w+)\(.*\);", line)[1])


def public_names():
    """Each name of the Python API, with its members and the parameters that have defaults."""
    for module in (pinhold, pinhold.cupy, pinhold.testing, pinhold.torch, symm):
        for name in module.__all__:
            value = getattr(module, name)
            is_plain = inspect.isfunction(value) or inspect.isbuiltin(value)
            members = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
            members = () if is_plain else members - set(dir(Exception))
            members = [member for member in members if not member.startswith("_")]
            yield from [name, *members]
            for call in [value, *(getattr(value, member, None) for member in members)]:
                if inspect.isfunction(call) and value is not pinhold.torch.memory_saver:
                    parameters = inspect.signature(call).parameters.values()
                    yield from (it.name for it in parameters if it.default is not it.empty)


def commands_and_flags():
    (commands,) = set(re.findall(r"{([\w,-]+)}", output_of(*PINHOLD, "--help")))
    yield from commands.split(",")
    for command in [[], *([name] for name in commands.split(","))]:
        yield from set(re.findall(r"--[\w-]+", output_of(*PINHOLD, *command, "--help"))) - {
            "--help"
        }


def variables():
    """Those that the package's Python and its extension module name."""
    package = Path(pinhold.__file__).parent
    for file in package.rglob("*.py"):
        yield from re.findall(r'"(PINHOLD_[A-Z_]+)"', file.read_text())
    for file in (ROOT / "rust").glob("*/src/**/*.rs"):
        yield from re.findall(r'var(?:_os)?\("(PINHOLD_[A-Z_]+)"', file.read_text())


def c_symbols():
    listed = output_of("nm", "--dynamic", "--defined-only", pinhold.torch.library_path())
    return re.findall(r" T (pinhold_\w+)", listed)


@pytest.mark.parametrize("find", [public_names, commands_and_flags, variables, c_symbols])
def test_the_reference_leaves_nothing_public_out(find):
    code = " ".join(re.findall(r"```.*?```|`.*?`", PAGES["reference"].read_text(), re.S))
    names = set(find())
    assert len(names) >= 2
    assert names - set(re.findall(r"[\w-]+", code)) == set()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert os.path.exists(target), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
