"""What the parties of the sealed protocol settle before training, and what that guarantees."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dpzv.config import Config
from dpzv.config.methods import SEALED
from dpzv.data.dataset import Matrix
from dpzv.data.split import Counts
from dpzv.errors import InputError
from dpzv.models.task import Task
from dpzv.privacy.mechanisms import keep_probability
from dpzv.privacy.plan import Finite, Noise, Plan, Stream
from dpzv.record import Record
from dpzv.transport.messages import Message, ProtocolError
from dpzv.vertical.sealed.defaults import most_scores, usual_bits
from dpzv.vertical.sealed.head import head_inputs
from dpzv.vertical.sealed.packing import Layout, choose_layout
from dpzv.vertical.sealed.queries import most_sums
from dpzv.vertical.sealed.targets import target_columns
from dpzv.vertical.spec import (
    ANY_CLIENT,
    HEAD,
    HONEST_CLIENTS,
    LABELS,
    ClientManifest,
    ServerSpec,
    TrainingSpec,
)

MOST_CLASSES = 4096
# In one round. A restarted server needs a new request, and one that deviates reads a little from
# each, so it must not get any number of them by claiming restarts.
MOST_REQUESTS = 8
PROGRESS_STEPS = 100  # in a round: the step of a "progress" message is round × this + per cent

_Bits = Annotated[int, Field(ge=1, le=16)]
_Rounds = Annotated[int, Field(ge=1, le=8)]
_Scores = Annotated[int, Field(ge=1, le=64)]


def stream_name(party: str, round_: int) -> str:
    """Each release has a stream of its own, so that the ledger charges it singly."""
    return f"{party}/{round_}"


class Caps(Record):
    """A client's offer: the most that it will send about a row. It rests on its config alone."""

    bits_per_row: Annotated[int, Field(ge=1, le=8192)]
    rounds: _Rounds | None
    scores: _Scores | None
    bits: _Bits | None

    @classmethod
    def of(cls, config: Config, client: str) -> "Caps":
        """The server names the classes, so their number raises no cap unless the config has it."""
        own = config.sealed
        scores = own.scores or min(max(len(config.server.classes or ()) - 1, 1), 64)
        stated = (own.rounds or 1) * scores * own.bits if own.bits else 0
        least = (own.rounds or 1) * (own.scores or 1)
        usual = usual_bits(config.holds(client) == "table")
        total = own.max_bits_per_row or max(usual, stated, least)
        return cls(bits_per_row=total, rounds=own.rounds, scores=own.scores, bits=own.bits)

    def excess(self, rounds: int, scores: int, bits: int) -> str | None:
        """What is asked beyond these caps, in words."""
        for key, asked in ("rounds", rounds), ("scores", scores), ("bits", bits):
            if asked > (cap := getattr(self, key) or asked):
                return f"sealed.{key} = {asked}, above its cap of {cap}"
        if (total := rounds * scores * bits) > self.bits_per_row:
            return (
                f"{total} bits a row, above its cap of {self.bits_per_row} "
                "(sealed.max_bits_per_row)"
            )
        return None


class SumsHeader(Record):
    """The fields of the "targets" and "sums" messages."""

    sums: Annotated[int, Field(ge=1, le=2**16)]  # K, the number of queries
    key: Annotated[int, Field(ge=0, lt=2**63)] = 0  # the number of the server's key


class SealedTrainingSpec(TrainingSpec):
    labels: Literal["encrypted", "randomised"]
    outputs: Annotated[int, Field(ge=1, le=MOST_CLASSES)]  # the classes, or 1 for a regression
    rounds: _Rounds
    scores: _Scores
    bits: _Bits
    clients: Annotated[tuple[str, ...], Field(max_length=1024)]
    # For each round under encryption. The clip norm is half of what one label can move a target.
    sum_noise: tuple[Noise, ...] = ()
    head_noise: tuple[Noise, ...] = ()
    label_epsilon: Annotated[float, Field(gt=0, le=100)] | None = None
    delta: float
    epsilon: Finite | None = None  # None: no guarantee holds
    epsilon_claimed: Finite | None = None

    @property
    def bits_per_row(self) -> int:
        return self.rounds * self.scores * self.bits

    @property
    def task(self) -> Task:
        """All that a client needs of it: neither the classes' names nor the label's range."""
        if self.outputs == 1:
            return Task(label_range=(0.0, 1.0))
        return Task(classes=tuple(map(str, range(self.outputs))))

    @property
    def label_classes(self) -> int:
        """Among how many values a label is randomised. A regression has its range's two ends."""
        return max(self.outputs, 2)

    @property
    def keep(self) -> float:
        """The chance that a randomised label is the true one."""
        return keep_probability(self.label_epsilon or math.inf, self.label_classes)

    @property
    def most_sums(self) -> int:
        return most_sums(self.counts.train, self.task, self.scores)

    def layout(self, round_: int, sums: int) -> Layout:
        std = self.sum_noise[round_].std
        return choose_layout(self.counts.train, target_columns(self.task), sums, std)

    @property
    def privacy(self) -> Plan:
        streams = {LABELS: Stream(event="labels", limit=1)} if self.labels == "randomised" else {}
        for round_, (sums, head) in enumerate(zip(self.sum_noise, self.head_noise, strict=True)):
            its = f", round {round_ + 1}" * (self.rounds > 1)
            for client in self.clients:
                streams[stream_name(client, round_)] = Stream(
                    event=f"sums{its}", limit=1, noise=sums
                )
            streams[stream_name(HEAD, round_)] = Stream(event=f"head{its}", limit=1, noise=head)
        return Plan(
            streams=streams,
            delta=self.delta,
            epsilon=self.epsilon,
            label_epsilon=self.label_epsilon,
        )

    @property
    def holds_against(self) -> str:
        return HONEST_CLIENTS if self.labels == "encrypted" else ANY_CLIENT

    def learns(self, offers: Mapping[str, Any]) -> tuple[str, str]:
        count = self.rounds * self.scores
        server = (
            f"{self.bits_per_row} bits a row from each client ({count} score{'s' * (count > 1)} "
            f"of {self.bits} bit{'s' * (self.bits > 1)}), and nothing else about any row."
        )
        if self.labels == "randomised":
            return server, f"The common IDs, and labels of which {self.keep:.0%} are the true ones."
        sums = "exact" if not self.sum_noise[0].std else "noisy"
        return server, (
            f"The common IDs, and {sums} sums over the labels. A client that deviates from the "
            "protocol can learn every label, undetected."
        )

    def findings(self) -> dict[str, Any]:
        sealed = self.model_dump(include={"labels", "rounds", "scores", "bits"})
        return {"sealed": sealed, "plan": self.privacy.model_dump()}

    def disclosure(self, client: str, offer: Any) -> dict[str, Any]:
        return {
            "width": self.rounds * self.scores,
            "uploads_reveal_columns": False,
            "disclosed_bits_per_row": self.bits_per_row,
        }

    def pack(self, upload: Tensor) -> dict[str, Tensor]:
        """[rows, n] codes as a string of `bits` bits each, the lowest first, filled with zeros."""
        bits = upload.numpy().reshape(-1, 1) >> np.arange(self.bits, dtype=np.int32) & 1
        return {"scores": torch.from_numpy(np.packbits(bits.astype(np.uint8), bitorder="little"))}

    def packed_bytes(self, codes: int) -> int:
        return math.ceil(codes * self.bits / 8)

    def unpack(self, message: Message, rows: int, width: int) -> Tensor:
        """The reverse of `pack`, to [rows, width] int32. Any bytes of that length are codes."""
        content, size = message.octets("scores"), self.packed_bytes(rows * width)
        if len(content) != size:
            raise ProtocolError(
                f"a {message.kind!r} message must hold {size} bytes of 'scores' for its {rows} "
                f"rows, not {len(content)}"
            )
        count = rows * width * self.bits
        bits = np.unpackbits(np.frombuffer(content, np.uint8), count=count, bitorder="little")
        codes = bits.reshape(rows, width, self.bits) @ (1 << np.arange(self.bits, dtype=np.int32))
        return torch.from_numpy(codes)

    def require_within(self, client: str, config: Config) -> None:
        """What a client agrees to is in its own config, and no server can change it."""
        if self.labels != config.sealed.labels:
            raise InputError(
                f'the server asks for sealed.labels = "{self.labels}", but the config of client '
                f'{client!r} has "{config.sealed.labels}"'
            )
        if excess := Caps.of(config, client).excess(self.rounds, self.scores, self.bits):
            raise InputError(
                f"the server asks client {client!r} for {excess}. No score was sent. The cap is "
                "in this client's own config."
            )

    def require_fit(self, client: str, config: Config, counts: Counts) -> None:
        """A client's check, before it allocates anything by these numbers."""
        self.require_within(client, config)
        releases = self.rounds if self.labels == "encrypted" else 0
        noises = (*self.sum_noise, *self.head_noise)
        fits = {
            "method": self.method == SEALED,
            "counts": self.counts == counts,
            "clients": client in self.clients,
            "rounds": releases or self.rounds == 1,
            "scores": self.scores <= most_scores(self.task),
            "noise": len(self.sum_noise) == len(self.head_noise) == releases
            and all(noise.std < 2**23 for noise in noises),
            "delta": self.delta == config.privacy.delta,
        }
        if wrong := [name for name, fit in fits.items() if not fit]:
            raise ProtocolError(
                f"the server's terms do not fit the matched rows or the config of client "
                f"{client!r}: {', '.join(wrong)}. Check that both run the same release of dpzv."
            )


class SealedManifest(ClientManifest):
    terms: SealedTrainingSpec
    offer: Caps


class SealedServerSpec(ServerSpec):
    terms: SealedTrainingSpec
    offers: dict[str, Caps]

    @property
    def epsilon_claimed(self) -> float | None:
        return self.terms.epsilon_claimed

    def guarantee(self) -> list[str]:
        terms, encrypted = self.terms, self.terms.labels == "encrypted"
        if terms.epsilon is None:
            labels = f"This run is NOT private: {self.not_private_because}."
        elif encrypted:
            labels = (
                "All that any group of clients receives, as long as they follow the protocol, is "
                f"(ε = {terms.epsilon:.4g}, δ = {terms.delta:g})-differentially private for "
                "replacing one row's label. So are their models and the private head."
            )
        else:
            labels = (
                f"All that any group of clients receives, whatever they do, is ε = "
                f"{terms.epsilon:.4g}-differentially private for replacing one row's label. So "
                "are their models and the private head."
            )
        columns = (
            f"Whatever the server does, a client sends it {terms.bits_per_row} bits about each "
            "row. That bounds information, and is not differential privacy: a score tells "
            "something about the columns that matter most, and a server that deviates can choose "
            "what it predicts. All scores come from one model, so they also tell something about "
            "the rows that it was fitted on. Predicting after a row's cells change sends that "
            "many bits again."
        )
        encryption = (
            "The sums rest on RLWE encryption, in a scheme that has had no outside review. A "
            "server that deviates may also read about 14 bits from each sum, and by claiming "
            f"restarts it can have each computed {MOST_REQUESTS} times."
        )
        features = "ε covers labels only, since the parties fit their features."
        return [labels, columns, *[encryption] * encrypted, features]

    def upload_limit(self, client: str, rows: int) -> int:
        return self.terms.packed_bytes(rows * self.terms.rounds * self.terms.scores)

    def unpack(self, client: str, message: Message, rows: int) -> Tensor:
        return self.terms.unpack(message, rows, self.terms.rounds * self.terms.scores)

    def head_inputs(self, own: Tensor, uploads: Mapping[str, Tensor]) -> Tensor:
        """Of as many rounds as all the `uploads` [rows, rounds × scores] have."""
        by_round = (uploads[client].split(self.terms.scores, dim=1) for client in self.offers)
        codes = [code for round_ in zip(*by_round, strict=False) for code in round_]
        return head_inputs(own, codes, self.terms.bits)

    def stored_inputs(self, own: Matrix, checkpoint: Mapping[str, Tensor]) -> Tensor:
        codes = {name: checkpoint[f"codes.{name}"] for name in self.offers}
        return self.head_inputs(torch.from_numpy(own), codes)
