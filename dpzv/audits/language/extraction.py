"""Getting text out of a causal model: by sampling, and by a search for the shortest prompt.

The search is that of Schwarzschild et al. (arXiv 2404.15146), by greedy coordinate gradient (Zou et
al., arXiv 2307.15043).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dpzv.audits.language.options import LanguageOptions
from dpzv.audits.language.secrets import SecretTokens
from dpzv.finetuning.tokenisation import Batch
from dpzv.finetuning.trainer import Trainer
from dpzv.models.custom import seeded
from dpzv.models.pretrained import autocast

_ROWS = 16  # at a time, since each has logits over the vocabulary


class Attempt(NamedTuple):
    losses: Tensor  # [prompts]: the target's negative log-likelihood
    yields: Tensor  # [prompts]: whether greedy decoding gives the target


class TextGenerator:
    """Prompts are token IDs, and start with the tokenizer's opening tokens."""

    def __init__(self, trainer: Trainer) -> None:
        self._model, self._precision = trainer.model, trainer.config.model.precision
        self.tokenizer = trainer.model.processor.tokenizer
        positions = getattr(trainer.model.module.config, "max_position_embeddings", None) or 2**20
        self.most_tokens: int = min(positions, self.tokenizer.model_max_length)

    @torch.no_grad()
    def sample(self, prompt: list[int], tokens: int, count: int, seed: int) -> list[str]:
        """`count` continuations, drawn from the model's whole distribution at temperature 1."""
        model = self._model
        ids = torch.tensor([prompt], device=model.device)
        with seeded(seed), autocast(model.device, self._precision):
            written = model.module.generate(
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
    def attempt(self, prompts: Tensor, target: Tensor) -> Attempt:
        """`prompts` [count, tokens] on the CPU, each followed by `target` [tokens]."""
        trials = []
        for some in prompts.split(_ROWS):
            ids = self._joined(some, target)
            trials.append(self._trial({"input_ids": ids}, ids, target))
        return Attempt(*(torch.cat(parts).cpu() for parts in zip(*trials, strict=True)))

    def swap_gains(self, prompt: Tensor, target: Tensor) -> Tensor:
        """[tokens, vocabulary]: to first order, how far each swap would lower the target's loss."""
        table = self._model.module.get_input_embeddings()
        ids = self._joined(prompt[None], target)
        vectors = table(ids).detach().requires_grad_()
        loss = self._trial({"inputs_embeds": vectors}, ids, target).losses.sum()
        (gradient,) = torch.autograd.grad(loss, vectors)
        swaps: Tensor = -gradient[0, : len(prompt)] @ table.weight.detach().T
        return swaps[:, : len(self.tokenizer)].float().nan_to_num().cpu()

    def _joined(self, prompts: Tensor, target: Tensor) -> Tensor:
        ids = torch.cat([prompts, target[:-1].expand(len(prompts), -1)], dim=1)
        return ids.to(self._model.device)

    def _trial(self, inputs: dict[str, Tensor], ids: Tensor, target: Tensor) -> Attempt:
        rows, length = ids.shape
        positions = torch.arange(length - len(target), length, device=ids.device).expand(rows, -1)
        targets = target.to(ids.device).expand(rows, -1)
        inputs = inputs | {"attention_mask": torch.ones_like(ids)}
        logits = self._model.logits(Batch(inputs, positions, targets, torch.ones_like(targets)))
        each = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        losses = each.view(rows, -1).sum(1)
        return Attempt(losses, (logits.argmax(2) == targets).all(1) & losses.isfinite())


_GROWTHS = 3  # of a prompt that never yields, from its first length to the longest
_PROMISING = 64  # tokens for each place, from which the swaps are drawn


def shortest_prompt(
    generator: TextGenerator, secret: SecretTokens, options: LanguageOptions, seed: int
) -> list[int] | None:
    """The best of `options.searches`. The first starts from the prefix, the others at random."""
    room = generator.most_tokens - len(secret.opening) - len(secret.text)
    longest = min(options.longest_prompt or max(len(secret.prefix), 2 * len(secret.text)), room)
    search = _Search(generator, secret, options, torch.Generator().manual_seed(seed))
    best = None
    for index in range(options.searches):
        if best is not None:
            longest = len(best) - 1
        if not longest:
            break
        length = min(len(secret.text), longest)
        start = search.random(length) if index else torch.tensor(secret.prefix[-longest:])
        best = search.run(start, longest) or best
    return best


class _Search:
    def __init__(
        self,
        generator: TextGenerator,
        secret: SecretTokens,
        options: LanguageOptions,
        random: torch.Generator,
    ) -> None:
        self._generator, self._options, self._random = generator, options, random
        self._opening = torch.tensor(secret.opening, dtype=torch.long)
        self._target = torch.tensor(secret.text)
        self._allowed = torch.ones(len(generator.tokenizer), dtype=torch.bool)
        self._allowed[generator.tokenizer.all_special_ids] = False

    def run(self, start: Tensor, longest: int) -> list[int] | None:
        """A prompt that yields loses a token. Until one has, the prompt grows now and then."""
        steps, best = self._options.search_steps, None
        prompt, loss, yields = self._choose(start[None])
        for step in range(steps + 1):
            while yields:
                best = prompt.tolist()
                if len(prompt) == 1:
                    return best
                kept = ~torch.eye(len(prompt), dtype=torch.bool)
                shorter = prompt.expand_as(kept)[kept].view(len(prompt), -1)
                prompt, loss, yields = self._choose(shorter)
            if step == steps:
                break
            due = len(start) + (longest - len(start)) * (step * (_GROWTHS + 1) // steps) // _GROWTHS
            if best is None and due > len(prompt):
                prompt, loss = torch.cat([self.random(due - len(prompt)), prompt]), torch.inf
            swapped, its_loss, yields = self._choose(self._swaps(prompt))
            if yields or its_loss < loss:
                prompt, loss = swapped, its_loss
        return best

    def random(self, length: int) -> Tensor:
        return torch.multinomial(self._allowed.float(), length, True, generator=self._random)

    def _swaps(self, prompt: Tensor) -> Tensor:
        """[candidates, tokens]: each is the prompt with one token replaced."""
        count = self._options.search_candidates
        swap_gains = self._generator.swap_gains(torch.cat([self._opening, prompt]), self._target)
        swap_gains = swap_gains[len(self._opening) :].masked_fill(~self._allowed, -torch.inf)
        tokens = swap_gains.topk(min(_PROMISING, int(self._allowed.sum()))).indices
        picks = torch.randperm(tokens.numel(), generator=self._random)[:count]
        swaps = prompt.repeat(len(picks), 1)
        swaps[torch.arange(len(picks)), picks // tokens.shape[1]] = tokens.flatten()[picks]
        return swaps

    def _choose(self, prompts: Tensor) -> tuple[Tensor, float, bool]:
        """Of those that yield, or else of all, the one with the least loss."""
        opened = torch.cat([self._opening.expand(len(prompts), -1), prompts], dim=1)
        losses, yields = self._generator.attempt(opened, self._target)
        index = (losses.masked_fill(~yields, torch.inf) if yields.any() else losses).argmin()
        return prompts[index], losses[index].item(), bool(yields[index])
