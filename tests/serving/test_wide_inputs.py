"""Vectors, and numbers that float32 would round together, are served with the scores of `predict`."""

import json

import numpy as np
import pandas as pd
import tritonclient.http as triton

from forerec import Predictor
from forerec.cli import main
from forerec.serving.model import Model
from forerec.serving.protocol import Body, describe_model
from tests.support.logs import read_scores


def test_vectors_and_close_numbers_are_served_in_json_and_binary(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    vectors, amounts = random.normal(size=(300, 3)).astype(np.float32), 10**10 + random.integers(99, size=300)
    tags = [f"t{a}^t{b}" for a, b in random.integers(9, size=(300, 2))]
    labels = vectors[:, 0] + (amounts - 10**10 - 50) / 30 > random.logistic(size=300)
    pd.DataFrame({"picture": list(vectors), "amount": amounts, "tags": tags, "y": labels}).to_parquet("log")
    for line in (
        "train log --out run --epochs 1",
        "export run --out export",
        "predict run log --out scores.csv",
    ):
        assert main(line.split()) == 0
    model = Model(Predictor.load("export"), "ranker", 100, 10_000)
    described = describe_model("ranker", "1", model.signature)["inputs"]
    assert [(each["datatype"], each["shape"]) for each in described] == [
        ("FP32", [-1, 3]),
        ("FP64", [-1]),
        ("BYTES", [-1]),
    ]

    def message(rows, binary):
        columns = vectors[rows], amounts[rows].astype(float), np.array(tags[rows], object)
        tensors = [
            triton.InferInput(each["name"], list(values.shape), each["datatype"]).set_data_from_numpy(
                values, binary
            )
            for each, values in zip(described, columns, strict=True)
        ]
        outputs = [triton.InferRequestedOutput("score", binary_data=False)]
        body, length = triton.InferenceServerClient.generate_request_body(tensors, outputs)
        return Body(body, length and str(length))

    nested = json.loads(message(slice(9, 12), False).body)
    nested["inputs"][0]["data"] = vectors[9:12].tolist()
    messages = [message(slice(4), True), message(slice(4, 9), False), Body(json.dumps(nested).encode())]
    nested["inputs"][0]["shape"] = [3]
    *answers, refusal = model.answer([*messages, Body(json.dumps(nested).encode())], lambda rows: None)
    scores = [score for answer in answers for score in json.loads(answer.body)["outputs"][0]["data"]]
    np.testing.assert_allclose(scores, read_scores("scores.csv")[:12], atol=1e-6)
    assert "needs the shape [rows, 3]" in str(refusal)
