"""A job that is installed as a package has no file of the user's, and its launcher's one line must not be blamed."""

import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.processes import cli, report

JOB = """
import time
import torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.ones(4)

def test_training(rank=0):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(Slow()):
        model(batch).sum().backward()
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.spawn(test_training)
"""
SLOW_LINE = JOB.splitlines().index("        time.sleep(0.05)") + 1
LAUNCHERS = {"spawn": sys.executable, "console script": Path(sysconfig.get_path("scripts"), "pytest")}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_slow_line_is_found_in_the_package(tmp_path, launcher):
    script = tmp_path / "site-packages" / "trainer.py"
    script.parent.mkdir()
    script.write_text(JOB)
    cli("run", "-o", tmp_path / "job", "--", LAUNCHERS[launcher], script, cwd=tmp_path)
    locations = [line["location"] for line in report(tmp_path / "job")["lines"]]
    assert f"{script}:{SLOW_LINE}" in locations
