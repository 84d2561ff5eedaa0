"""Whether an interface's counters show one completion per N sends."""

from collections.abc import Mapping

COUNTERS = ("tx_posted", "tx_signaled", "tx_forced_signals", "tx_gap_markers", "tx_completions")
TOLERANCE = 0.1


class DisprovedError(Exception):
    """The counters contradict the rate."""


def prove_rate(counters: Mapping[str, int], rate: int) -> str:
    """The arithmetic, for an interface that has no send in flight."""
    posted, signaled, forced, markers, completions = (counters[name] for name in COUNTERS)
    sends = posted - markers
    scheduled = completions - forced - markers
    if completions != signaled:
        raise DisprovedError(f"{signaled} requests were signaled, but {completions} completed")
    if scheduled <= 0:
        raise DisprovedError(f"none of {sends} sends was signaled for being the {rate}th")

    # An early signal restarts the count, so it may cover up to `rate` requests as well.
    fewest, most = -(-posted // rate) - forced - markers, sends // rate
    arithmetic = f"""\
sends        {posted} posted - {markers} gap markers = {sends}
completions  {completions} = {scheduled} scheduled + {forced} forced + {markers} gap markers
expected     {fewest} to {most} scheduled, since any signal restarts the count of {rate}
measured     {sends} / {scheduled} = {sends / scheduled:.2f} sends per scheduled completion
             {sends} / {completions} = {sends / completions:.2f} sends per completion of any kind"""
    if not fewest <= scheduled <= most or sends / scheduled > rate * (1 + TOLERANCE):
        raise DisprovedError(f"that is not one completion per {rate} sends:\n{arithmetic}")
    return arithmetic
