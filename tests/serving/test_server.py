import gzip
import json
import socket

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import forerec
from tests.serving.support import INFER, Server, answer_of, encoded, inputs, until

TOKEN, QUEUE = "test-token-5f3a", 4


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    limits = (
        f"--max-rows 300 --max-body 100KB --max-queue {QUEUE} --timeout 2 --allow-host ML.example".split()
    )
    with Server(trained.export, tmp_path_factory.mktemp("server"), *limits, token=TOKEN).running() as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def close(scores, expected):
    np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.parametrize("binary", [True, False, ("item", "price")])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_the_real_client_gets_the_scores_of_the_predict_command(server, client, trained, binary, count):
    outputs = None if binary is True else [triton.InferRequestedOutput("score", binary_data=bool(binary))]
    tensors = inputs(trained.rows[:count], binary)[::-1]
    result = client.infer("ranker", tensors, outputs=outputs, request_id="é\n1", headers=dict(server.headers))

    close(result.as_numpy("score"), trained.scores[:count])
    assert ("data" in result.get_output("score")) == (not binary)
    assert result.get_response()["id"] == "é\n1"


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_compressed_request_for_a_named_version_is_scored(server, client, trained, algorithm):
    tensors, headers = inputs(trained.rows[:9]), dict(server.headers)
    result = client.infer("ranker", tensors, "1", headers=headers, request_compression_algorithm=algorithm)
    close(result.as_numpy("score"), trained.scores[:9])


def test_health_and_metadata_follow_the_protocol(server, client):
    assert server.address.startswith("127.0.0.1:")
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("ranker", headers=server.headers)
    assert not client.is_model_ready("other", headers=server.headers)
    assert not client.is_model_ready("ranker", "2", headers=server.headers)
    extensions = ["binary_tensor_data", "model_configuration"]
    about = {"name": "forerec", "version": forerec.__version__, "extensions": extensions}
    assert client.get_server_metadata(server.headers) == about
    model = client.get_model_metadata("ranker", headers=server.headers)
    kinds = {"user_id": "BYTES", "item": "BYTES", "tags": "BYTES", "price": "FP32", "seen_at": "BYTES"}
    assert model["inputs"] == [
        {"name": name, "datatype": kind, "shape": [-1]} for name, kind in kinds.items()
    ]
    assert model["outputs"] == [{"name": "score", "datatype": "FP32", "shape": [-1]}]


def test_the_routes_that_kserves_and_tritons_clients_read_have_their_json(server, client):
    assert json.loads(server.call("/v2/health/live")[1]) == {"live": True}
    assert json.loads(server.call("/v2/models/ranker/ready")[1]) == {"name": "ranker", "ready": True}
    assert server.call("/v2/") == server.call("/v2")
    config = client.get_model_config("ranker", "1", headers=server.headers)
    assert (config["name"], config["max_batch_size"]) == ("ranker", 300)
    assert {"name": "item", "data_type": "TYPE_STRING", "dims": []} in config["input"]


def test_a_proxy_or_page_that_is_named_gets_scores(server, trained):
    body, headers = encoded(trained.rows[:2])
    for given in ({"Host": "ml.example"}, {"Host": "ml.example:443", "Origin": "https://ml.example"}):
        close(server.infer(body, headers | given)[1], trained.scores[:2])
    assert server.infer(body, headers | {"Origin": "https://ml.example.page.test"})[0] == 403


def test_errors_reach_the_client_as_the_protocol_defines_them(server, client, trained):
    with pytest.raises(InferenceServerException, match=r"\[400\] the request lacks 'item'"):
        client.infer("ranker", inputs(trained.rows[:2].drop(columns="item")), headers=dict(server.headers))
    for path, code in (("/v2/models/other", 404), ("/nowhere", 404), (INFER, 405)):
        status, text = server.call(path)
        assert (status, list(json.loads(text))) == (code, ["error"])
    assert server.infer(b"not gzip", {"Content-Encoding": "gzip"})[0] == 400
    assert server.call("/v2", headers={"Content-Length": "many"})[0] == 400


def test_requests_past_a_limit_get_413_that_states_it(server, trained):
    large = b" " * 100_001
    for request, limit in (
        (encoded(trained.rows[:301]), "300"),
        ((large, {}), "100,000"),
        ((iter([large]), {}), "100,000"),  # Chunked, so that no header gives its size.
        ((gzip.compress(100 * large), {"Content-Encoding": "gzip"}), "100,000"),
    ):
        status, error = server.infer(*request)
        assert status == 413 and f"limit of {limit}" in error
    assert server.metric("forerec_held_bytes") == 0


def test_a_burst_is_batched_and_what_the_queue_cannot_hold_gets_503(server, trained):
    batches = server.metric("forerec_batch_rows_count")
    answers = server.together([encoded(trained.rows[row : row + 1]) for row in range(12)])

    scored = {row: scores[0] for row, (status, scores) in enumerate(answers) if status == 200}
    assert {status for status, _ in answers} == {200, 503}
    assert len(scored) > QUEUE
    close(list(scored.values()), trained.scores[list(scored)])
    assert server.metric("forerec_batch_rows_count") - batches < len(scored)
    assert server.infer(*encoded(trained.rows[:1]))[0] == 200


def test_bad_requests_fail_alone_in_their_batch(server, trained):
    good, no_time = encoded(trained.rows[5:9]), encoded(trained.rows[:2].assign(seen_at="soon"))
    answers = server.together([good, good, no_time, (b"{", {}), good])

    assert [status for status, _ in answers] == [200, 200, 400, 400, 200]
    assert "input row 0: column 'seen_at' holds 'soon'" in answers[2][1]
    close([scores for status, scores in answers if status == 200], [trained.scores[5:9]] * 3)


def test_only_probes_get_by_without_the_token(server, trained):
    for given in ("", "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer \xff"):
        wrong = {"Authorization": given}
        for path in ("/v2", "/v2/models/ranker", "/v2/models/other", "/metrics"):
            assert server.call(path, headers=wrong)[0] == 401
        assert server.call(INFER, encoded(trained.rows[:1], False)[0], wrong)[0] == 401
        assert server.call("/v2/health/ready", headers=wrong) == (200, '{"ready": true}')
    assert TOKEN not in " ".join(server.process.args) + server.log.read_text() + server.call("/metrics")[1]


def test_metrics_count_requests_and_take_no_label_from_them(server, trained):
    def counts():
        scored = server.metric("forerec_requests_total", endpoint="infer", code="200")
        return np.array(
            [scored, *map(server.metric, ("forerec_batch_rows_sum", "forerec_request_seconds_count"))]
        )

    before = counts()
    server.infer(*encoded(trained.rows[:7]))
    for path in ("/stray", "/v2/models/stray", "/v2/models/ranker/versions/stray", "/v2?stray"):
        server.call(path)
    assert list(counts() - before) == [1, 7, 1]
    assert "stray" not in server.call("/metrics")[1]


def test_stalled_clients_hold_up_nobody_and_are_dropped(server, trained):
    request = encoded(trained.rows[:5])
    silent, halting, gone = server.connect().sock, server.connect().sock, server.begin(*request)
    halting.sendall(f"POST {INFER} HTTP/1.1\r\nHost: ".encode())
    uploads = [server.begin(*request) for _ in range(3 * QUEUE)]
    gone.sock.shutdown(socket.SHUT_RDWR)

    close(server.infer(*request)[1], trained.scores[:5])
    assert {answer_of(upload)[0] for upload in uploads} == {408}
    assert silent.recv(1) == halting.recv(1) == b""
    until(lambda: server.metric("forerec_held_bytes") == 0)


def test_the_bytes_of_unfinished_uploads_are_bounded(server):
    uploads = [server.begin(b" " * 100_000, {}) for _ in range(40)]
    statuses = [answer_of(upload)[0] for upload in uploads]
    assert set(statuses) == {408, 503} and statuses.count(408) <= 32
