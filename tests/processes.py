"""Processes that send each other CUDA tensors, and that a test steers from outside.

Each is a fork, so the test's own process must not start CUDA.
"""

import atexit
import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.reduction import ForkingPickler

import torch


class RemoteError(Exception):
    pass


class Process:
    """Runs code with the names of the test's module, and keeps what that assigns."""

    def __init__(self, **variables):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, dict(sys._getframe(1).f_globals), variables
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        atexit.register(self.kill)

    def start(self, code, **names):
        self._pipe.send((code, names))

    def result(self):
        is_done, value = self._pipe.recv()
        if not is_done:
            raise RemoteError(value)
        return value

    def __call__(self, code, **names):
        """The value of an expression, or None after statements."""
        self.start(code, **names)
        return self.result()

    def kill(self):
        self._process.kill()
        self._process.join()

    def stop(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def resume(self):
        os.kill(self._process.pid, signal.SIGCONT)


def _serve(pipe, names, variables):
    os.environ.update({name: str(value) for name, value in variables.items()})
    names |= {"dumps": dumps, "loads": pickle.loads}
    while True:
        code, more = pipe.recv()
        names |= more
        try:
            try:
                compiled = compile(code, "<test>", "eval")
            except SyntaxError:
                compiled = compile(code, "<test>", "exec")
            pipe.send((True, eval(compiled, names)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


def dumps(value):
    return bytes(ForkingPickler.dumps(value))


def stock_receiver(tensor):
    """A command that opens the tensor with torch's own allocator, and prints its largest value."""
    code = "import pickle, sys, torch; print(pickle.loads(bytes.fromhex(sys.argv[1])).cpu().max())"
    return sys.executable, "-c", code, dumps(tensor).hex()


def is_mapped(address):
    ask, memory_type = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute, ctypes.c_int()
    return ask(ctypes.byref(memory_type), 2, ctypes.c_size_t(address)) == 0


def active_after_collecting():
    torch.cuda.ipc_collect()
    return torch.cuda.memory_stats()["active_bytes.all.current"]
