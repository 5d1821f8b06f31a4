"""Modules and layers, named as in PyTorch and written in NumPy calls."""

from stagejit.nn.activations import Dropout, LogSoftmax, ReLU, Sigmoid, SiLU, Softplus, Tanh, log_softmax
from stagejit.nn.containers import ModuleList, Sequential
from stagejit.nn.convolution import Conv2d, MaxPool2d
from stagejit.nn.linear import Embedding, Flatten, Linear
from stagejit.nn.module import Module
from stagejit.nn.normalisation import BatchNorm, BatchNorm1d, BatchNorm2d, LayerNorm
from stagejit.nn.parameter import Parameter
from stagejit.nn.recurrent import LSTM, LSTMCell

__all__ = [
    "LSTM",
    "BatchNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Tanh",
    "log_softmax",
]
