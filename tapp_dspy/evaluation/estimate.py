"""Estimates the calls, tokens and cost of a run without loading a model."""

from dataclasses import dataclass

from dspy.lm15 import Usage

from tapp_dspy.adapters.lm_calls import MAX_ANSWER_TOKENS
from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.remote.transports.litellm_transport import estimate_cost
from tapp_dspy.evaluation.plan import Plan


@dataclass(frozen=True)
class Estimate:
    """Tokens are counted with GPT-2's tokenizer, which approximates others on English text."""

    calls: int
    input_tokens: int
    max_output_tokens: int

    def compute_cost_range(self, deployment: Deployment) -> tuple[float, float] | None:
        """Return the minimum and maximum dollars on `deployment`, or None if it has no price."""
        if deployment.is_local or deployment.self_hosted:
            return 0.0, 0.0
        minimum = estimate_cost(deployment, Usage(self.input_tokens, 0))
        maximum = estimate_cost(deployment, Usage(self.input_tokens, self.max_output_tokens))
        return None if minimum is None or maximum is None else (minimum, maximum)


def estimate_plan(plan: Plan) -> tuple[dict[str, Estimate], Estimate]:
    """Return an estimate per condition of `plan`, and a total that counts shared prompts once."""
    token_counts = {call: query.count_tokens() for call, query in plan.queries.items()}
    max_tokens = plan.experiment.max_tokens or MAX_ANSWER_TOKENS

    def estimate_conditions(*names: str) -> Estimate:
        calls = {row.call for row in plan.rows if row.call and row.condition in names}
        input_tokens = sum(token_counts[call] for call in calls)
        return Estimate(len(calls), input_tokens, len(calls) * max_tokens)

    by_condition = {name: estimate_conditions(name) for name in plan.conditions}
    return by_condition, estimate_conditions(*plan.conditions)
