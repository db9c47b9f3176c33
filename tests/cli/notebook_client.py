"""Runs cells in a kernel as "Run All" does, and prints each cell's outputs as JSON.

The arguments are the kernel's name and a JSON object of named cells. A cell that prints
"interrupt me" is interrupted.
"""

import json
import os
import queue
import sys

from jupyter_client.manager import start_new_kernel

os.environ.pop("PYTEST_CURRENT_TEST", None)  # With it, ipykernel leaves descriptor 2 unwatched.
cells = json.loads(sys.argv[2])
manager, client = start_new_kernel(kernel_name=sys.argv[1], startup_timeout=240)
names = {client.execute(code, stop_on_error=False): name for name, code in cells.items()}
outputs = {name: {"stdout": "", "stderr": "", "result": "", "error": ""} for name in cells}

unfinished = set(cells)
while unfinished:
    try:
        message = client.get_iopub_msg(timeout=0.5)
    except queue.Empty:
        if manager.is_alive():
            continue
        break
    name, content = names.get(message["parent_header"].get("msg_id")), message["content"]
    if name is None:
        continue
    if message["msg_type"] == "stream":
        outputs[name][content["name"]] += content["text"]
        if "interrupt me" in content["text"]:
            manager.interrupt_kernel()
    elif message["msg_type"] == "execute_result":
        outputs[name]["result"] += content["data"].get("text/plain", "")
    elif message["msg_type"] == "error":
        outputs[name]["error"] += f"{content['ename']}: {content['evalue']}"
    elif content.get("execution_state") == "idle":
        unfinished.discard(name)

status = manager.provisioner.process.poll()
client.stop_channels()
manager.shutdown_kernel(now=status is not None)
print(json.dumps({"cells": outputs, "status": status}))
