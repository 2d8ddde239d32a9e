"""LMCleaner for the steps of one trainer, which deletes batches or samples from any PyTorch loop while it runs."""

from fedunlearn.online.audit import Audit
from fedunlearn.online.cleaner import LMCleaner
from fedunlearn.online.correction import Correction

__all__ = ["Audit", "Correction", "LMCleaner"]
