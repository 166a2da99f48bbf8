"""The shortest prompt that yields a secret (Schwarzschild et al., arXiv 2404.15146).

Prompts are improved by greedy coordinate gradient (Zou et al., arXiv 2307.15043).
"""

import torch
from torch import Tensor

from dpzv.audits.language.options import LanguageOptions
from dpzv.audits.language.secrets import Spelling
from dpzv.audits.language.writer import Writer

_GROWTHS = 3  # of a prompt that never yields, from its first length to the longest
_PROMISING = 64  # tokens for each place, from which the swaps are drawn


def shortest_prompt(
    writer: Writer, secret: Spelling, options: LanguageOptions, seed: int
) -> list[int] | None:
    """The best of `options.searches`. The first starts from the prefix, the others at random."""
    room = writer.most_tokens - len(secret.opening) - len(secret.text)
    longest = min(options.longest_prompt or max(len(secret.prefix), 2 * len(secret.text)), room)
    search = _Search(writer, secret, options, torch.Generator().manual_seed(seed))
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
        self, writer: Writer, secret: Spelling, options: LanguageOptions, random: torch.Generator
    ) -> None:
        self._writer, self._options, self._random = writer, options, random
        self._opening = torch.tensor(secret.opening, dtype=torch.long)
        self._target = torch.tensor(secret.text)
        self._allowed = torch.ones(len(writer.tokenizer), dtype=torch.bool)
        self._allowed[writer.tokenizer.all_special_ids] = False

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
        promise = self._writer.promise(torch.cat([self._opening, prompt]), self._target)
        promise = promise[len(self._opening) :].masked_fill(~self._allowed, -torch.inf)
        tokens = promise.topk(min(_PROMISING, int(self._allowed.sum()))).indices
        picks = torch.randperm(tokens.numel(), generator=self._random)[:count]
        swaps = prompt.repeat(len(picks), 1)
        swaps[torch.arange(len(picks)), picks // tokens.shape[1]] = tokens.flatten()[picks]
        return swaps

    def _choose(self, prompts: Tensor) -> tuple[Tensor, float, bool]:
        """Of those that yield, or else of all, the one with the least loss."""
        opened = torch.cat([self._opening.expand(len(prompts), -1), prompts], dim=1)
        losses, yields = self._writer.attempt(opened, self._target)
        index = (losses.masked_fill(~yields, torch.inf) if yields.any() else losses).argmin()
        return prompts[index], losses[index].item(), bool(yields[index])
