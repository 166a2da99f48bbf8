"""`dpzv privacy`."""

import math
from typing import Annotated

import typer

from dpzv.errors import InputError
from dpzv.report.summaries import show_events
from dpzv.report.terminal import say


def privacy(
    epsilon: Annotated[float | None, typer.Option(help="Find the noise for this ε.")] = None,
    noise_multiplier: Annotated[
        float | None, typer.Option(help="Find the ε of this noise on replies (std / clip norm).")
    ] = None,
    delta: float = 1e-5,
    rows: Annotated[int, typer.Option(min=1, help="Training rows.")] = 60_000,
    batch_size: Annotated[int, typer.Option(min=1)] = 4096,
    epochs: Annotated[int, typer.Option(min=1)] = 10,
    clients: Annotated[int, typer.Option(min=1, max=1024)] = 4,
    head_share: Annotated[
        float, typer.Option(help="The head's share of μ², with --epsilon.")
    ] = 0.5,
    head_noise_multiplier: Annotated[
        float | None, typer.Option(help="The head's noise, with --noise-multiplier.")
    ] = None,
    head_steps: Annotated[int, typer.Option(min=1)] = 400,
    head_batch_size: Annotated[int, typer.Option(min=1)] = 4096,
) -> None:
    """What noise for this ε, or what ε for this noise? Trains nothing."""
    from dpzv.config import build_config

    if (epsilon is None) == (noise_multiplier is None) or (epsilon and head_noise_multiplier):
        raise InputError(
            "give either --epsilon, or --noise-multiplier and the head's if it has one"
        )
    for multiplier in noise_multiplier, head_noise_multiplier:
        if multiplier is not None and not 0.01 <= multiplier <= 1e9:
            raise InputError(f"a noise multiplier must lie from 0.01 to 1e9, not {multiplier}")
    ranges = {
        "delta": delta,
        "head_share": head_share,
        "epsilon": 1.0 if epsilon is None else epsilon,
    }
    build_config({"data": {"dataset": "digits"}, "privacy": ranges}, origin="the options")
    if epsilon == math.inf:
        say("ε = inf needs no noise, and gives no privacy.")
        return

    from dpzv.privacy import accounting
    from dpzv.privacy.plan import Noise
    from dpzv.privacy.schedule import Schedule
    from dpzv.runs.results import Event
    from dpzv.vertical.open.plan import OpenPlan, paper_multiplier, with_noise

    batches = math.ceil(rows / batch_size)
    plan = OpenPlan(
        schedule=Schedule(rows=rows, batches=batches, steps=epochs * batches, seed=0),
        clients=tuple(map(str, range(clients))),
        replies=Noise(multiplier=noise_multiplier or 0.0),
        head=Noise(multiplier=head_noise_multiplier or 0.0),
        head_steps=head_steps,
        head_sample_rate=min(head_batch_size / rows, 1.0),
        delta=delta,
    )
    if epsilon is not None:
        plan = with_noise(plan, epsilon, head_share)
    say(f"{clients} clients, {rows:,} rows, {epochs} epochs of {batches:,} batches.", "")
    show_events([Event.of(event) for event in plan.privacy.events()])
    scope = "" if plan.head.multiplier else " for the replies alone; the head's noise adds to it"
    say(
        f"True ε = {accounting.epsilon(plan.privacy.events(), delta):.4f} at δ = {delta:g}{scope}.",
        "",
    )

    replies = plan.privacy.events()[0]
    say("The published formula takes credit for batches that the clients can see:")
    # It is inversely proportional to μ, so one value of it gives the μ that it claims.
    claimed_mu = paper_multiplier(plan.schedule, clients, 1.0) / replies.noise_multiplier
    say(
        f"- For these replies it claims ε = {accounting.gaussian_epsilon(claimed_mu, delta):.4f}. "
        f"Their true ε is {accounting.epsilon([replies], delta):.4f}."
    )
    if epsilon is not None:
        paper = with_noise(plan, epsilon, 0.0, paper=True).privacy.events()
        say(
            f"- For a claimed ε = {epsilon:g} it sets a noise multiplier of "
            f"{paper[0].noise_multiplier:.5g}. The true ε of those replies is "
            f"{accounting.epsilon(paper, delta):.4f}."
        )
