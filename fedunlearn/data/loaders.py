"""Finding the rows that a user's DataLoader draws from."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from fedunlearn.errors import Refused


def dataset_of(origin: str, loader: data.DataLoader[Any]) -> Any:
    """Give a loader's Dataset, narrowed to its sampler's rows. Its batch size and its order do not count."""
    if loader.collate_fn not in (data.default_collate, data.default_convert):
        raise Refused(
            f"{origin} returned a DataLoader with a collate_fn, which would not be run. Do its work in the Dataset's "
            "items; to pad sequences with zeros, set data.shape."
        )
    if isinstance(loader.dataset, data.IterableDataset):
        return loader.dataset
    if (rows := _rows(sampler := _sampler(loader))) is None:
        raise Refused(
            f"{origin} returned a DataLoader whose {type(sampler).__name__} does not name one fixed set of rows, so "
            "it is not known which are this client's. Return a torch.utils.data.Subset of them."
        )
    return data.Subset(loader.dataset, list(dict.fromkeys(rows.tolist())))


def leaves_out_rows(loader: data.DataLoader[Any]) -> bool:
    """Say whether a loader may draw from only some of its Dataset."""
    dataset: Any = loader.dataset
    rows = _rows(_sampler(loader))
    return not isinstance(dataset, data.IterableDataset) and (rows is None or len(rows) < len(dataset))


def _sampler(loader: data.DataLoader[Any]) -> object:
    batches = loader.batch_sampler
    return loader.sampler if batches is None else batches.sampler if type(batches) is data.BatchSampler else batches


def _rows(sampler: Any) -> Any:
    """List the positions that a sampler gives in every epoch, or give None where they could vary."""
    if type(sampler) is data.SubsetRandomSampler:
        sampler = sampler.indices
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler):
        whole = len(sampler) == len(sampler.data_source) and not getattr(sampler, "replacement", False)
        sampler = range(len(sampler)) if whole else None
    listed = isinstance(sampler, range | list | tuple | np.ndarray | Tensor) and not any(map(np.ndim, sampler[:1]))
    return np.asarray(sampler, np.int64) if listed else None
