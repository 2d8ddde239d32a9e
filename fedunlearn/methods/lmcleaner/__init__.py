"""LMCleaner: carry the effect of leaving data out forward along a logged training trajectory."""
