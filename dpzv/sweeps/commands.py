"""Which command a spec repeats. Each is imported only if it is chosen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpzv.config.loading import is_finetune
from dpzv.errors import InputError
from dpzv.sweeps.kinds import Kind
from dpzv.sweeps.spec import Settings, Spec


def choose_kind(spec: Spec, origin: Path, tree: Mapping[str, Any], settings: Settings) -> Kind:
    """`tree` is the base config, and `settings` are all that one cell sets on top of it."""
    command = "finetune" if is_finetune(tree, settings) else "simulate"
    if spec.command not in (None, "audit", command):
        raise InputError(
            f'{origin}: command is "{spec.command}", but {spec.config} is a config for {command}. '
            "A fine-tuning config is one that sets model.name."
        )
    if spec.command != "audit" and any(key.split(".")[0] == "audit" for key in (*tree, *settings)):
        raise InputError(f'{origin}: audit.* keys are set, so the spec needs command = "audit"')
    return (_finetunings if command == "finetune" else _simulations)(spec, origin)


def _finetunings(spec: Spec, origin: Path) -> Kind:
    from dpzv.sweeps.finetunings import Finetunings

    if spec.winners.head == "refit":
        raise InputError(f"{origin}: fine-tuning has no refit head. Remove winners.head.")
    if spec.command != "audit":
        return Finetunings(spec.shared_process)
    from dpzv.audits.language import LanguageOptions
    from dpzv.sweeps.audits import Audits

    return Audits(Finetunings(shared_process=True), LanguageOptions)


def _simulations(spec: Spec, origin: Path) -> Kind:
    from dpzv.sweeps.simulations import Simulations

    if spec.shared_process:
        raise InputError(
            f"{origin}: shared_process is for fine-tuning. Vertical runs share a process under "
            'network.transport = "memory".'
        )
    if spec.command != "audit":
        return Simulations()
    from dpzv.audits.options import Options
    from dpzv.sweeps.audits import Audits

    return Audits(Simulations(), Options)
