"""Layers for models of your own, with TorchRec's names, arguments and state-dict keys."""

from forerec.modules.crossnet import CrossNet, LowRankCrossNet, LowRankMixtureCrossNet, VectorCrossNet
from forerec.modules.deepfm import DeepFM, FactorizationMachine
from forerec.modules.mlp import MLP, Perceptron, SwishLayerNorm
from forerec.modules.regroup import ComputeJTDictToKJT, ComputeKJTToJTDict, KTRegroupAsDict

__all__ = [
    "MLP",
    "ComputeJTDictToKJT",
    "ComputeKJTToJTDict",
    "CrossNet",
    "DeepFM",
    "FactorizationMachine",
    "KTRegroupAsDict",
    "LowRankCrossNet",
    "LowRankMixtureCrossNet",
    "Perceptron",
    "SwishLayerNorm",
    "VectorCrossNet",
]
