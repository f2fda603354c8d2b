"""Run the scripts in tests/stacks/scripts in processes of their own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "stacks" / "scripts"
CAPTURE_FAILED = 3
TIMEOUT = 1500


def run_script(name, *words, launcher=()):
    paths = [ROOT, ROOT / "examples", ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        [sys.executable, *launcher, SCRIPTS / f"{name}.py", *words],
        env=os.environ | loopback | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    ) as process:  # fmt: skip
        try:
            output = process.communicate(timeout=TIMEOUT)[0]
        finally:
            # Not killed: a launcher that is asked to stop takes its workers with it.
            process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


# The stacks without a config of their own.
VARIANTS = {
    "fsdp1": "fsdp2 --fsdp_version 1 --fsdp_sync_module_states false",
    "zero1": "zero2 --zero_stage 1",
    "split": "ddp",
}


def accelerate_launch(stack, processes):
    config, *changes = VARIANTS.get(stack, stack).split()
    path = ROOT / "examples" / "accelerate" / f"{config}.yaml"
    return (
        "-m", "accelerate.commands.launch", "--config_file", path, "--num_processes", str(processes),
        "--main_process_ip", "127.0.0.1", "--main_process_port", free_port(), *changes,
    )  # fmt: skip
