"""Rows over a mesh, in one process and in two; and compiled functions in a pool of processes."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import quick_xla
from extras import needs

HERE = Path(__file__).parent


def outputs_of(*commands, **variables):
    """Runs them side by side."""
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parent), inherited.get("PYTHONPATH")]))
    with ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, *command],
                env=inherited | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands), "\n".join(outputs)
    return outputs


def workers(devices, *argument_lists):
    commands = [[HERE / "sharded_worker.py", *arguments] for arguments in argument_lists]
    return outputs_of(
        *commands, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(devices), JAX_ENABLE_X64="0", XLA_FLAGS=quick_xla.FLAGS
    )


@needs("jax")
def test_four_devices_give_the_gradients_of_one():
    assert "agreed in 1 process" in workers(4, [])[0]


@needs("jax")
def test_two_processes_give_the_gradients_of_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    assert all("agreed in 2 process" in output for output in workers(2, [port, "0"], [port, "1"]))


@needs("cloudpickle")
def test_compiled_functions_run_in_a_spawned_pool():
    assert "agreed" in outputs_of([HERE / "pool_worker.py"])[0]


def test_jax_is_imported_only_when_asked_for_and_its_absence_is_explained():
    code = """if True:
        import sys, pytest, stagejit as sj
        assert not {"jax", "cupy"} & set(sys.modules)
        sys.modules["jax"] = None
        for ask in (sj.interop.to_jax, sj.interop.from_jax, lambda fn: sj.compile(fn, backend="jax")):
            with pytest.raises(RuntimeError, match="stagejit.jax"):
                ask(abs)
        print("explained")
    """
    assert "explained" in outputs_of(["-c", code])[0]
