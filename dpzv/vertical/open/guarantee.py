"""The guarantee in plain words, as every report gives it."""

import math

from dpzv.vertical.open.spec import EncoderInfo, ServerSpec, TrainingSpec


def guarantee(setup: ServerSpec, epsilon: float | None, classes_stated: bool) -> list[str]:
    plan = setup.terms.plan
    if epsilon is None:
        lines = [f"This run is NOT private: {setup.not_private_because}."]
    else:
        what = "label" + ", and its features outside that group" * (setup.protects != "labels")
        lines = [
            f"All that any group of clients receives, whatever they send, is (ε = {epsilon:.4g}, "
            f"δ = {plan.delta:g})-differentially private for replacing one row's {what}. So are "
            "the encoders and the private head."
        ]
        if setup.protects == "labels":
            lines.append(
                "ε does not cover features: preprocessing was fitted on them, or clients "
                "backpropagate through them."
            )
    if plan.epsilon_claimed is not None:
        lines.append(f"The claimed ε = {plan.epsilon_claimed:.4g} does not hold.")
    lines.append(
        "Not covered: the server sees uploads in the clear, and they can reveal a client's columns."
        if not all(offer.upload_noise for offer in setup.offers.values())
        else "The server sees uploads only under each client's own noise and ε."
    )
    lines.append(
        "Not covered: metrics, the refit head and its predictions (keep them from the clients), "
        "which IDs are present, timing, and a run directory rolled back to an older copy."
    )
    if not classes_stated:
        lines.append("The class names were read from the label file, and treated as public.")
    return lines


def measurements(terms: TrainingSpec, client: str, offer: EncoderInfo) -> int:
    """How many nearly linear measurements of one training row reach the server."""
    schedule = terms.plan.schedule
    shape = terms.method_for(client, offer).differences_shape(1)
    per_step = offer.width + (math.prod(shape) if shape else 0)
    return offer.width + schedule.uses(schedule.steps) * per_step


def reveals_columns(terms: TrainingSpec, client: str, offer: EncoderInfo) -> bool:
    """Given a measurement per column, a server that knows a few rows can solve for the rest."""
    return not offer.upload_noise and measurements(terms, client, offer) >= offer.columns
