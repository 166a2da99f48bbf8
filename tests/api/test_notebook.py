"""The example notebook, run in a real kernel."""

import re
import tempfile

import nbclient
import nbformat
import pytest
from federations import REPOSITORY
from jupyter_client import AsyncKernelManager

from dpzv.api.notebook import Bar
from dpzv.runs.progress import Progress


class Watched(nbclient.NotebookClient):
    """It keeps what a display showed before its last update."""

    shown = ()

    def process_message(self, message, *others):
        if message["msg_type"] == "update_display_data":
            self.shown += (message["content"]["data"].get("text/html", ""),)
        return super().process_message(message, *others)


@pytest.mark.slow
def test_the_notebook_runs_and_its_bars_come_and_go(tmp_path, monkeypatch):
    notebook = nbformat.read(REPOSITORY / "examples/notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        kernel = AsyncKernelManager(transport="ipc", ip=f"{short}/kernel")
        client = Watched(notebook, kernel, timeout=200)
        client.execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"accuracy ([\d.]+)%", text)[1]) > 50
    assert "the claim is not exceeded" in text
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 1
    for words in "training: ", "run 3 of 3", "auditing: ":
        assert any(re.match(f"<progress value=.*{words}", markup) for markup in client.shown)
    assert "<progress" not in str(outputs)


def test_a_bar_shows_a_users_text_as_text():
    class Handle:
        def update(self, bundle, raw):
            self.markup = bundle["text/html"]

    bar = Bar(handle := Handle())
    bar.announce("<b>run</b>")
    bar.report(Progress("training", 1, 4, 0.5))
    assert handle.markup.startswith('<progress value="1" max="4"></progress> &lt;b&gt;run')
