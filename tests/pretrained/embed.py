"""Prints fastembed's embeddings: python embed.py FOLDER TEXT..."""

import json
import sys

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

folder, *texts = sys.argv[1:]
TextEmbedding.add_custom_model(
    "ours", PoolingType.MEAN, normalization=False, sources=ModelSource(hf="ours"), dim=32
)
model = TextEmbedding("ours", specific_model_path=folder, local_files_only=True, threads=1)
print(json.dumps([row.tolist() for row in model.embed(texts)]))
