"""The `[local]` and `[server]` settings."""

from typing import Literal

from pydantic import Field

from fedunlearn.core.section import Rate, Section, Text


class Local(Section):
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(32, ge=1)
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = Field(0.05, gt=0)
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    loss: Text = None
    train: Text = None


class Server(Section):
    lr: Rate = None
    momentum: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.99, ge=0, lt=1)
    tau: float = Field(1e-3, gt=0)
    trim: float = Field(0.2, ge=0, le=0.5)
    mu: float = Field(0.01, ge=0)
