"""A causal model, as one who wants its secrets would use it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dpzv.finetuning.examples import Batch
from dpzv.finetuning.job import Job
from dpzv.models.custom import seeded
from dpzv.models.pretrained import computing

_ROWS = 16  # at a time, since each has logits over the vocabulary


class Trial(NamedTuple):
    losses: Tensor  # [prompts]: the target's negative log-likelihood
    yields: Tensor  # [prompts]: whether greedy decoding gives the target


class Writer:
    """Prompts are token IDs, and start with the tokenizer's opening tokens."""

    def __init__(self, job: Job) -> None:
        self._network, self._precision = job.network, job.config.model.precision
        self.tokenizer = job.network.encoder.tokenizer
        positions = getattr(job.network.model.config, "max_position_embeddings", None) or 2**20
        self.most_tokens: int = min(positions, self.tokenizer.model_max_length)

    @torch.no_grad()
    def sample(self, prompt: list[int], tokens: int, count: int, seed: int) -> list[str]:
        """`count` continuations, drawn from the model's whole distribution at temperature 1."""
        network = self._network
        ids = torch.tensor([prompt], device=network.device)
        with seeded(seed), computing(network.device, self._precision):
            written = network.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(tokens, self.most_tokens - len(prompt)),
                num_return_sequences=count,
                pad_token_id=self.tokenizer.pad_token_id,
                remove_invalid_values=True,  # of a run that diverged
                # A model's own generation settings would otherwise apply.
                do_sample=True,
                num_beams=1,
                temperature=1.0,
                top_k=0,
                top_p=1.0,
                repetition_penalty=1.0,
            )
        return self.decode(written[:, len(prompt) :].tolist())

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        return list(self.tokenizer.batch_decode(rows, skip_special_tokens=True))

    @torch.no_grad()
    def attempt(self, prompts: Tensor, target: Tensor) -> Trial:
        """`prompts` [count, tokens] on the CPU, each followed by `target` [tokens]."""
        trials = []
        for some in prompts.split(_ROWS):
            ids = self._joined(some, target)
            trials.append(self._trial({"input_ids": ids}, ids, target))
        return Trial(*(torch.cat(parts).cpu() for parts in zip(*trials, strict=True)))

    def promise(self, prompt: Tensor, target: Tensor) -> Tensor:
        """[tokens, vocabulary]: to first order, how far each swap would lower the target's loss."""
        table = self._network.model.get_input_embeddings()
        ids = self._joined(prompt[None], target)
        vectors = table(ids).detach().requires_grad_()
        loss = self._trial({"inputs_embeds": vectors}, ids, target).losses.sum()
        (gradient,) = torch.autograd.grad(loss, vectors)
        swaps: Tensor = -gradient[0, : len(prompt)] @ table.weight.detach().T
        return swaps[:, : len(self.tokenizer)].float().nan_to_num().cpu()

    def _joined(self, prompts: Tensor, target: Tensor) -> Tensor:
        ids = torch.cat([prompts, target[:-1].expand(len(prompts), -1)], dim=1)
        return ids.to(self._network.device)

    def _trial(self, inputs: dict[str, Tensor], ids: Tensor, target: Tensor) -> Trial:
        rows, length = ids.shape
        positions = torch.arange(length - len(target), length, device=ids.device).expand(rows, -1)
        targets = target.to(ids.device).expand(rows, -1)
        inputs = inputs | {"attention_mask": torch.ones_like(ids)}
        logits = self._network.logits(Batch(inputs, positions, targets, torch.ones_like(targets)))
        each = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        losses = each.view(rows, -1).sum(1)
        return Trial(losses, (logits.argmax(2) == targets).all(1) & losses.isfinite())
