"""Choose which tools stay strict within the request-wide limits."""

from collections import Counter
from collections.abc import Mapping, Set

from .._schema.strict import StrictCost


def choose_strict_tools(costs: Mapping[str, StrictCost], read_only_names: Set[str], limits: StrictCost) -> set[str]:
    """Return the largest set that fits in `limits`. Ties go to the set with the most tools that have side effects."""
    if sum(costs.values(), StrictCost()).is_within_limits(limits):
        return set(costs)
    # Only a bounded number of tools with equal cost can fit. Pruning the rest keeps 500 tools fast.
    counts: Counter[StrictCost] = Counter()
    candidates = []
    for name in sorted(costs, key=read_only_names.__contains__):
        cost = costs[name]
        counts[cost] += 1
        if StrictCost(counts[cost], cost.optional * counts[cost], cost.unions * counts[cost]).is_within_limits(limits):
            candidates.append(name)

    # Knapsack: for each total cost, the highest count of tools with side effects, and the names that reach it.
    best: dict[tuple[int, int, int], tuple[int, tuple[str, ...]]] = {(0, 0, 0): (0, ())}
    for name in candidates:
        cost, has_side_effects = costs[name], name not in read_only_names
        for (tools, optional, unions), (score, names) in list(best.items()):
            total = (tools + 1, optional + cost.optional, unions + cost.unions)
            fits = total[0] <= limits.tools and total[1] <= limits.optional and total[2] <= limits.unions
            if fits and (total not in best or best[total][0] < score + has_side_effects):
                best[total] = (score + has_side_effects, (*names, name))
    return set(max(best.values(), key=lambda entry: (len(entry[1]), entry[0]))[1])
