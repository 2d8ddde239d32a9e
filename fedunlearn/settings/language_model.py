"""What `task = "language-model"` needs of the other settings, and implies for them."""

from fedunlearn.core.task_names import LANGUAGE_MODEL
from fedunlearn.settings.data import Data
from fedunlearn.settings.model import Model


def its_data(data: Data, task: str | None) -> Data:
    """Check the columns that are named. A prompt and a response are then read as the two columns of text."""
    pair = tuple(name for name in (data.prompt, data.response) if name)
    if task != LANGUAGE_MODEL:
        if pair or data.alternatives:
            raise ValueError(f'prompt, response and alternatives are for task = "{LANGUAGE_MODEL}". Set that too')
        return data
    if (pair and (len(set(pair)) != 2 or data.text not in ((), pair))) or not (pair or data.text):
        raise ValueError("a language model needs either data.text, or two columns as data.prompt and data.response")
    if data.label or data.features:
        raise ValueError("a language model has no labels and no other inputs, so leave out label and features")
    if data.alternatives and not pair:
        raise ValueError("alternatives are other responses, so they need data.prompt and data.response")
    return data.model_copy(update={"text": pair or data.text, "labelled": False})


def its_model(model: Model, task: str | None) -> Model:
    """Check the model. A language model gets no new head, so its default is to train adapters."""
    if task != LANGUAGE_MODEL:
        return model
    if not model.pretrained:
        raise ValueError('a language model comes from Hugging Face. Set model.name, such as "hf:distilbert/distilgpt2"')
    return model.model_copy(update={"tune": "adapters"}) if model.tune == "head" else model
