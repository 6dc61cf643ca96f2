"""Load balancing, fallbacks and rate limits."""

import dspy
import pytest
from dspy.utils.exceptions import LMAuthError, LMServerError

from tapp_dspy import TAPP, load_lm
from tapp_dspy.backends.bridge import get_backend
from tests.backends.fakes import (
    HttpReply,
    build_completion,
    build_error,
)


def predict_batch(lm, row_count, thread_count=1):
    rows = [dspy.Example(question=str(n)).with_inputs("question") for n in range(row_count)]
    with dspy.context(lm=lm):
        results = TAPP("question -> answer").batch(rows, thread_count, disable_progress_bar=True)
    return [result.get_details() for result in results]


def predict(lm):
    return TAPP("question -> answer")(question="?", lm=lm).get_details()


def load_with_fallback(project, main, fallback):
    (project / "tapp.toml").write_text(f"""
        [models.main]
        model = "hosted_vllm/big"
        api_base = "{main}"
        retries = 1
        fallbacks = ["fallback"]
        [models.fallback]
        model = "hosted_vllm/small"
        api_base = "{fallback}"
    """)
    return load_lm("main")


def test_load_is_balanced_by_weight(start_server):
    light, heavy = start_server(), start_server()
    deployments = [{"api_base": light.url}, {"api_base": heavy.url, "weight": 4}]
    results = predict_batch(load_lm("hosted_vllm/m", deployments=deployments, cache=False), 100)
    assert 0 < len(light.posts) < len(heavy.posts)
    assert {answer.model for answer in results} == {"hosted_vllm/m"}


def test_failing_deployment_enters_cooldown(start_server):
    failing, healthy = start_server(build_error(500, "Oops")), start_server()
    lm = load_lm("hosted_vllm/m", deployments=[{"api_base": s.url} for s in (failing, healthy)])
    assert [answer.value for answer in predict_batch(lm, 40)] == ["Paris"] * 40
    assert len(failing.posts) == 1


def test_fallback_is_used_after_retries_with_one_warning(start_server, project, caplog):
    main, fallback = start_server(build_error(503, "Down")), start_server(build_completion(" Rome"))
    results = predict_batch(load_with_fallback(project, main.url, fallback.url), 3)
    assert {(a.value, a.model) for a in results} == {("Rome", "hosted_vllm/small")}
    assert len(main.posts) == 2
    assert caplog.text.count("Using a fallback") == 1


def test_fallbacks_share_one_retry_budget(start_server, project):
    main, fallback = start_server(build_error(500, "Oops")), start_server(build_error(500, "Oops"))
    with pytest.raises(LMServerError):
        predict(load_with_fallback(project, main.url, fallback.url))
    assert (len(main.posts), len(fallback.posts)) == (2, 1)


def test_fallback_does_not_mask_auth_error(start_server, project):
    fallback = start_server()
    with pytest.raises(LMAuthError):
        predict(load_with_fallback(project, start_server(build_error(401, "No")).url, fallback.url))
    assert not fallback.posts


def test_fallback_response_is_not_cached_for_primary(start_server, project):
    down = build_error(500, "Oops")
    urls = (
        start_server(down, down, build_completion()).url,
        start_server(build_completion(" Rome")).url,
    )
    assert [predict(load_with_fallback(project, *urls)).value for _ in range(2)] == [
        "Rome",
        "Paris",
    ]


def test_concurrency_limits_requests_in_flight(start_server):
    server = start_server(HttpReply(body=build_completion(), delay=0.05))
    predict_batch(load_lm("hosted_vllm/m", api_base=server.url, concurrency=3), 12, thread_count=12)
    assert server.max_active_count == 3


@pytest.mark.parametrize("limit", [{"rpm": 600}, {"tpm": 300_000}])
def test_rate_limit_delays_requests(start_server, limit):
    server = start_server()
    predict_batch(load_lm("hosted_vllm/m", api_base=server.url, **limit), 5, thread_count=5)
    assert server.posts[-1].time - server.posts[0].time > 0.3


def test_is_fallback_recognizes_the_fallbacks_model(start_server, project):
    primary = start_server(build_completion() | {"model": "big-v2"}, build_error(500, "Oops"))
    lm = load_with_fallback(project, primary.url, start_server().url)
    assert [get_backend(lm).is_fallback(predict(lm).model) for _ in range(2)] == [False, True]
