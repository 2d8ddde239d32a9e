"""The run folder: its manifest, stored artefacts, requests and receipts. Opening one does not import torch."""
