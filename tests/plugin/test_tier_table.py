"""The table of the models' tiers says what the recorded outcomes say."""

from tests.e2e import tiers


def test_the_page_is_current():
    text = tiers.PAGE.read_text()
    assert "`Llama`" in text
    assert text == tiers.with_table(text), "run python -m tests.e2e.tiers"


def test_architectures_with_one_outcome_share_a_row():
    fused = {"fused": True, "fast_step": True}
    outcomes = {
        "AForCausalLM": {"refused": "sparse MLA"},
        "BForCausalLM": fused,
        "CForCausalLM": {"fused": "their CMLP", "fast_step": "its state"},
        "DForCausalLM": fused,
        "EForCausalLM": fused | {"differs": "a wider window"},
    }
    assert tiers.table(outcomes).splitlines()[2:] == [
        "| Fused layers | fast |  | 2 | `B`, `D` |",
        "| Ops only | vLLM's, for its state | what the start-up log names | 1 | `C` (their CMLP) |",
        "| Differs | fast | a wider window | 1 | `E` (fused) |",
        "| Refused |  | sparse MLA | 1 | `A` |",
    ]
