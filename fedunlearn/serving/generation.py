"""A language model's predictions: the text that it writes after each prompt."""

from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedunlearn.core.schema import Schema
from fedunlearn.data import prompts
from fedunlearn.models.causal import CausalModel
from fedunlearn.standalone.table import Table


def generate(model: nn.Module, table: Table, schema: Schema) -> NDArray[np.str_]:
    """Answer each prompt, or continue each text, greedily, until it ends or is as long as a row of training."""
    given = prompts.prompts_of(table, schema)
    found = cast(CausalModel, model).complete(given, [schema.shape[0] - len(own) for own in given])
    return np.array(prompts.decoded(found, schema), str)
