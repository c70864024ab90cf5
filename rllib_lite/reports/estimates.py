"""An estimate from a log in words. Every sentence and label says that it is an estimate."""

from collections.abc import Mapping

from rllib_lite.reports.verdicts import short_number, verdict_sentence
from rllib_lite.storage.records import Compared, EstimateSummary


def estimated_return(estimate: EstimateSummary) -> str | None:
    """The estimated return and its interval in words. None if the log could not be modelled."""
    if estimate["return"] is None or not estimate["interval"]:
        return None
    low, high = estimate["interval"]
    text = f"estimated return {estimate['return']:.5g} (95% interval {low:.5g} to {high:.5g})"
    return text if estimate["trusted"] else f"{text}, not to be trusted"


def result_sentence(estimate: EstimateSummary) -> str:
    """Whether the policy is estimated to beat the logging policy, or else why that is unclear."""
    if estimate["result"] == "unclear" or not estimate["difference_interval"]:
        return f"Unclear whether it is better than the logging policy. {estimate['reason']}"
    least, most = sorted(abs(end) for end in estimate["difference_interval"])
    return (
        f"Estimated to be {estimate['result']} than the logging policy, by "
        f"{short_number(least)} to {short_number(most)} (95% interval)."
    )


def baseline_sentence(
    estimate: EstimateSummary, compared_with: Mapping[str, Compared]
) -> str | None:
    """How the policy compares with the baseline in the same model, if the run has one."""
    if "baseline" not in compared_with:
        return estimate["baseline_reason"]
    score = f"The baseline's estimated return is {compared_with['baseline']['score']:.5g}"
    if estimate["baseline_reason"]:
        return f"{score}, but that is not to be trusted. {estimate['baseline_reason']}"
    if not estimate["trusted"]:
        return f"{score}. It is unclear which of the two is better."
    return f"{score}. {verdict_sentence(compared_with, 'the estimate')}"


def estimate_lines(
    estimate: EstimateSummary, compared_with: Mapping[str, Compared]
) -> dict[str, str | None]:
    """The estimate as text by label."""
    logged = None
    if estimate["logged_return"] is not None:
        logged = f"return {estimate['logged_return']:.5g}"
        if estimate["episodes"]:
            logged += (
                f", in the {estimate['episodes']:,} held-out episodes that the estimate starts from"
            )
    outside = estimate["outside_log"]
    return {
        "estimate": estimated_return(estimate),
        "logged": logged,
        "outside": None
        if outside is None
        else f"{outside:.0%} of the policy's steps leave the log",
        "verdict": result_sentence(estimate),
        "baseline": baseline_sentence(estimate, compared_with),
    }


def short_result(estimate: EstimateSummary) -> str:
    """The result in a few words, for a tag."""
    return {
        "better": "estimate beats log",
        "worse": "estimate below log",
        "unclear": "estimate unclear",
    }[estimate["result"]]
