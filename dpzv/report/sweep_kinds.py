"""What differs between the page of a vertical sweep and that of a fine-tuning one."""

from typing import NamedTuple

from dpzv.report.markup import KEEP_WITH_DATA, KEEP_WITH_SERVER
from dpzv.report.wording import Tree


class Family(NamedTuple):
    scores: tuple[str, ...]  # keys of `wording.SUFFIXES`, each with a column
    plotted: tuple[str, ...]  # those that have a plot too
    costs_title: str
    costs: dict[str, tuple[str, str]]  # by heading: a figure and its unit
    charts: dict[str, str]  # by title: a figure in bytes
    costs_note: str
    shared_note: str
    covers: tuple[str, ...]
    keep: str

    @property
    def has_heads(self) -> bool:
        return "refit" in self.scores


_VERTICAL = Family(
    scores=("private", "refit"),
    plotted=("private", "refit"),
    costs_title="Bytes and memory",
    costs={
        "bytes up": ("bytes_up", "bytes"),
        "bytes down": ("bytes_down", "bytes"),
        "client's peak": ("client_peak_memory_bytes", "bytes"),
        "server's peak": ("server_peak_memory_bytes", "bytes"),
        "training time": ("seconds", "seconds"),
    },
    charts={
        "Bytes up": "bytes_up",
        "Bytes down": "bytes_down",
        "Peak memory of the largest client": "client_peak_memory_bytes",
        "Peak memory of the server": "server_peak_memory_bytes",
    },
    costs_note="Means over seeds. Bytes are those of training, over all clients.",
    shared_note=(
        "On the memory transport, all parties and all earlier runs share one process, so a peak "
        "there says nothing about a party or a method."
    ),
    covers=(
        "A run's ε bounds what any group of clients can learn, from all that they receive in that "
        "run, about one row's label. Where it protects “labels and features”, it also covers that "
        "row's features outside the group.",
        "Not covered: unless a client adds noise of its own, the server sees its uploads in the "
        "clear, and they can reveal its columns.",
        "Not covered: metrics, the refit head and its predictions, which IDs are present, timing, "
        "and a run directory rolled back to an older copy.",
    ),
    keep=KEEP_WITH_SERVER,
)
_FINETUNE = Family(
    scores=("tuned", "untrained"),
    plotted=("tuned",),
    costs_title="Memory and time",
    costs={
        "tuned weights": ("tuned_weights", "count"),
        "steps": ("steps", "count"),
        "peak memory": ("peak_memory_bytes", "bytes"),
        "peak CUDA memory": ("peak_cuda_bytes", "bytes"),
        "training time": ("seconds", "seconds"),
    },
    charts={"Peak memory": "peak_memory_bytes", "Peak CUDA memory": "peak_cuda_bytes"},
    costs_note="Means over seeds. A peak is that of a run's whole process, imports included.",
    shared_note="These runs shared one process, so none has a peak of its own.",
    covers=(
        "A run's ε bounds what its tuned weights reveal about one training record, its text and "
        "its label: about adding or removing it under Poisson sampling, and about replacing it "
        "under shuffling. The same ε is a stronger guarantee under replacing.",
        "A secret that stands in several records, or in the pretraining data, is protected less "
        "or not at all.",
        "Not covered: the validation and test rows, every score, the choice of rows by "
        "data.shots, cached states, and timing.",
    ),
    keep=KEEP_WITH_DATA,
)


def family(sweep: Tree) -> Family:
    return _FINETUNE if sweep.get("kind") == "finetune" else _VERTICAL
