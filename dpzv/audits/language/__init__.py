"""The audit of a fine-tuning config: two bounds on ε, and what the model memorised."""

from dpzv.audits.language.options import LanguageOptions
from dpzv.audits.language.running import audit_finetune, audit_language

__all__ = ["LanguageOptions", "audit_finetune", "audit_language"]
