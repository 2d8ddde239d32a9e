"""The audit of a language model: how well it still knows the forgotten text, and the rest."""
