"""Expected values from numpy, ml_dtypes and transformers, sharing nothing with the library."""

import hashlib
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import torch

NUMPY_DTYPE = {torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16, torch.float32: np.float32}


def to_numpy(tensor):
    return np.frombuffer(tensor.contiguous().view(torch.uint8).numpy().tobytes(), NUMPY_DTYPE[tensor.dtype]).reshape(
        tensor.shape
    )


def to_torch(array, dtype):
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).view(array.shape)


def pack(weight, group_size):
    """Returns codes, scales and the dequantized weight."""
    values, stored_as = to_numpy(weight).astype(np.float32), NUMPY_DTYPE[weight.dtype]
    rows, columns = values.shape
    codes = np.zeros((rows, (columns + 1) // 2), np.uint8)
    scales = np.zeros((rows, -(-columns // group_size)), stored_as)
    dense = np.zeros((rows, columns), stored_as)
    for column in range(columns):
        group = column // group_size
        largest = np.abs(values[:, group * group_size : (group + 1) * group_size]).max(axis=1)
        scales[:, group] = (largest / np.float32(7)).astype(stored_as)
        scale = scales[:, group].astype(np.float32)
        ratio = np.divide(values[:, column], scale, out=np.zeros(rows, np.float32), where=scale != 0)
        code = np.clip(np.rint(ratio), -8, 7).astype(np.int8)
        codes[:, column // 2] += (code + 8).astype(np.uint8) * (16 if column % 2 else 1)
        dense[:, column] = (code.astype(np.float32) * scale).astype(stored_as)
    return torch.from_numpy(codes), to_torch(scales, weight.dtype), to_torch(dense, weight.dtype)


def ngram_ids(config, tokens, starts, context):
    """From transformers' own layer, one request at a time, with its table replaced by the identity."""
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

    class Ids(torch.nn.Module):
        weight = torch.empty(0)

        def forward(self, ids):
            return ids[..., None]

    with mock.patch("torch.nn.Embedding", lambda rows, width: SimpleNamespace(rows=rows)):  # the real one takes GiBs
        layer = Qwen4ExpTextNGramEmbedding(config, config.heads, 0, config.layer)
    assert layer.ngram_embedding.rows == config.rows
    layer.ngram_embedding = Ids()
    requests = zip(context, tokens.tensor_split(starts[1:-1]), strict=True)
    return torch.cat([layer(torch.cat([before, own])[None], None)[0, len(before) :] for before, own in requests])


def digest(*tensors):
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(f"{str(tensor.dtype)[6:]}{list(tensor.shape)}".encode())
        hashed.update(tensor.view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()
