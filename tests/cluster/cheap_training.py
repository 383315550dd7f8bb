"""A training function that sleeps, and logs each epoch with the node that ran it."""

import errno
import os
import time
from pathlib import Path

FAULT = os.environ.get("CHEAP_FAULT")
"""What is wrong with this node."""
if FAULT == "import":
    raise ImportError("no libcheap")


def score(x, epoch, epochs):
    return (1 - (x - 0.8) ** 2) * epoch / epochs


def train(values, trial):
    if FAULT == "full disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if values.get("reads_data"):
        assert trial.data.exists()
    if trial.number == values.get("leaks_in"):
        raise PermissionError(f"rejected the key {os.environ['AWS_SECRET_ACCESS_KEY']}")
    assert trial.state == (str(trial.first_epoch).encode() if trial.first_epoch else None)
    for epoch in range(trial.first_epoch + 1, trial.epochs + 1):
        time.sleep(values["seconds"])
        while Path(values["log"]).with_suffix(".hold").exists() and epoch > 2:
            time.sleep(0.05)
        with Path(values["log"]).open("a") as log:
            log.write(f"{trial.number} {epoch} {time.time()} {os.environ.get('ARO_TEST_NODE')}\n")
        trial.save(str(epoch).encode())
        yield score(values["x"], epoch, trial.epochs)
