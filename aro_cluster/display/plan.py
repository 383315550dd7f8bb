"""What a staged search may choose, and what it expects to do, in lines of text."""

from aro_cluster.run.formatting import milliseconds
from aro_cluster.search.staged.choices import Outlook
from aro_cluster.search.staged.levers import Levers


def choice_lines(levers: Levers) -> list[str]:
    lines = [f"Limit     {levers.limit}", f"Latency   as measured on {levers.machine}"]
    for network in levers.networks:
        sizes = [size for size in network.ms if size in levers.sizes]
        ends = (f"{size} px ({milliseconds(network.ms[size])})" for size in dict.fromkeys([sizes[0], sizes[-1]]))
        lines.append(f"Choice    {network.name}: {' to '.join(ends)}")
    return lines


def plan_lines(outlook: Outlook) -> list[str]:
    if outlook.least_needed > 1:
        return ["Final     none: no training of this size and length fits in the time"]
    levers, small = outlook.levers, outlook.tuning()
    final = small.final if small else outlook.final()
    assert outlook.compared
    cut = "" if outlook.compared == levers.defaults else ", cut to fit"
    tuning = "none, since the final training makes more of the compute"
    if small:
        tuning = f"about {outlook.trials_before(final, small.regime)} trials of {levers.described(small.regime)}"
    return [
        f"Defaults  {levers.described(outlook.compared)}{cut}",
        "Race      cheap trials, for as long as they are worth their cost; they may change what follows",
        f"Tuning    {tuning}",
        f"Final     {levers.described(final.regime)}, on {final.seeds} seed{'s' * (final.seeds > 1)}",
    ]
