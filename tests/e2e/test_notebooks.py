"""The notebooks, from top to bottom in a real kernel. The default tier runs the first, with a few steps."""

import nbformat
import pytest
from nbclient import NotebookClient

from harness import ROOT, exhaustive

FEWER = """
STEPS = 4
MODEL += ["train.batch_size=2", "validation.clips=3", "validation.levels=2", "validation.inference_steps=2"]
"""
# The notebook about memory needs the plan, and one is enough to cover the rehearsal.
LEANER = 'MODEL += ["run.rehearse=false", "memory.plan=false"]'
CONCLUSIONS = {
    "1-quick-start": "Held-out loss went from",
    "2-what-to-train": "of the step time",
    "3-precision": "than the seed's effect",
    "4-what-fits": "GiB, and fits",
    "5-from-a-loss-to-a-paper": "loss-motion.pdf",
}


def execute(name, folder, settings=""):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += settings
    NotebookClient(notebook, timeout=1800, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert CONCLUSIONS[name] in printed and "nan" not in printed.split()
    return [page for output in outputs if 'class="vidtune"' in (page := output.get("data", {}).get("text/html", ""))]


def test_every_notebook_is_run_here():
    assert {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")} == CONCLUSIONS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1-quick-start", *exhaustive("2-what-to-train", "3-precision", "4-what-fits")])
def test_a_notebook_runs_with_fewer_steps(name, tmp_path):
    views = execute(name, tmp_path, FEWER + LEANER * name.startswith(("2", "3")))
    assert views and all("step 4 of 4" in view and "(completed)" in view for view in views)
    assert name != "1-quick-start" or views[0].count("<video") >= 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CONCLUSIONS)
def test_a_notebook_runs_as_written(name, tmp_path):
    assert all("(completed)" in view for view in execute(name, tmp_path))
