"""LMCleaner for the steps of one trainer: delete batches or samples from any PyTorch loop while it runs."""

from fedunlearn.lmcleaner.steps.audit import Audit
from fedunlearn.lmcleaner.steps.cleaner import LMCleaner
from fedunlearn.lmcleaner.steps.correction import Correction

__all__ = ["Audit", "Correction", "LMCleaner"]
