"""The audit of a fine-tuning config: two bounds on ε, and what the model memorised."""

from dpzv.experiments.audit.language.options import LanguageOptions

__all__ = ["LanguageOptions"]
