"""What tests share: filled arrays, and running code in other processes."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import pytest
import standin
from pinhold import _native
from pinhold.torch._compat import FIRST_WITH_DEVICE, series

KIB, MIB = 2**10, 2**20
ROOT = Path(__file__).parent.parent
PINHOLD = (sys.executable, "-m", "pinhold")
needs_device_mode = pytest.mark.torch(FIRST_WITH_DEVICE)


def has_gpu():
    """Whether kernels run."""
    return not standin.is_loaded() and _native.survey() is not None


def torch_is(since="0.0", before="99.0"):
    return series(since) <= series(version("torch")) < series(before)


def filled(host, size, value):
    array = host.empty(size, "u1")
    array[:] = value
    return array


def run(*command, timeout=100, **variables):
    """Runs a command with more environment variables, and never raises for its status."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    words = [str(word) for word in command]
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=timeout)


def output_of(*command, **variables):
    done = run(*command, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@contextmanager
def started(*command, **options):
    """A process that is killed at the end with its children, so that a failed test cannot hang."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _run_alone(body, prelude="", arguments=(), **variables):
    code = (
        f"import runpy, sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n{prelude}\n"
        f"runpy.run_path({body.__code__.co_filename!r})[{body.__name__!r}].body(*{arguments!r})\n"
        "print('finished')"
    )
    assert output_of(sys.executable, "-c", code, **variables).endswith("finished")


def isolated(**variables):
    """Runs a test in a new interpreter, since installing cannot be undone."""

    def decorate(body):
        def test():
            _run_alone(body, **variables)

        test.body = body
        return test

    return decorate


def under(*allocators, cases=(None,), gpus="torch_gpus", **variables):
    """`isolated`, with a GPU or the stand-in, once for each of "stock", "host" and "device".

    With `cases`, the body is run for each, and takes it as its argument.
    """
    marks = {"device": needs_device_mode}

    def decorate(body):
        @pytest.mark.parametrize("case", cases)
        @pytest.mark.parametrize(
            "allocator", [pytest.param(name, marks=marks.get(name, ())) for name in allocators]
        )
        def test(allocator, case, request):
            install = f"import pinhold.torch; pinhold.torch.install(device={allocator == 'device'})"
            prelude = "" if allocator == "stock" else install
            environment = request.getfixturevalue(gpus) | variables
            _run_alone(body, prelude, () if case is None else (case,), **environment)

        test.body = body
        return test

    return decorate


def on_standin(*allocators, **options):
    """`under`, on the stand-in even where there is a GPU."""
    return under(*allocators, gpus="standin_gpus", **options)


def in_a_fork(body):
    """Runs `body` in a forked child, and checks that it returns."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            body()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@contextmanager
def stderr_of_c():
    """Yields a function that returns what has been written to descriptor 2."""
    with tempfile.NamedTemporaryFile() as file:
        usual = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield Path(file.name).read_text
        finally:
            os.dup2(usual, 2)
            os.close(usual)


def proc_bytes(file, field):
    line = next(line for line in Path(file).read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * KIB


def eventually(condition, seconds=20):
    """Waits for something that another thread or process does in its own time."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()
