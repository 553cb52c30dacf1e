"""Recommendation models whose embedding tables outgrow one device, or memory itself."""

from forerec import optim
from forerec.errors import CollectiveError, ForerecError, InputError, PlanError, StorageError, UsageError
from forerec.optim import clip_grad_norm_
from forerec.planner import Access, Constraint, Plan, Topology
from forerec.sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from forerec.specs import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType
from forerec.tables import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    dense_parameters,
    dot_interaction,
    mean_loss,
    shard,
    unwrap,
)

__version__ = "0.1.0"
