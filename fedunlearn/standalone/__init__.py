"""From raw input to a model's input, and from its output to answers.

FedUnlearn reads users' data with this package, and an export holds a copy of it. So it imports nothing else of
FedUnlearn, and its modules import each other by relative names.
"""
