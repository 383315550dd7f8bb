"""Turns Tune's `param_space` into our parameters, and their values back into a config."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ray.tune.search import sample

from aro_cluster.search.space import Parameter

Path = tuple[Any, ...]


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every value in nested dicts, lists and tuples that is not a container holding domains."""
    if isinstance(tree, Mapping) and "grid_search" in tree:
        raise ValueError(f"{_name(path)}: AROSearch does not run grids. Use tune.choice.")
    if isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(branch, (*path, key))
    else:
        yield path, tree


class ParamSpace:
    """A nested space. Its parameters are named by their paths, joined with slashes."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        self._tree = tree
        domains = [(path, leaf) for path, leaf in leaves(tree) if isinstance(leaf, sample.Domain)]
        self._paths = [path for path, _ in domains]
        self.parameters = [_parameter(_name(path), domain) for path, domain in domains]

    def config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        def fill(tree: Any, path: Path) -> Any:
            if isinstance(tree, sample.Domain):
                return copy.deepcopy(values[_name(path)])
            if isinstance(tree, dict):
                return {key: fill(branch, (*path, key)) for key, branch in tree.items()}
            if type(tree) in (list, tuple):
                return type(tree)(fill(branch, (*path, index)) for index, branch in enumerate(tree))
            return tree

        return dict(fill(dict(self._tree), ()))

    def values(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """The searched values in a point that is nested as the space is. It may leave some out."""
        known = {path[:length] for path, _ in leaves(self._tree) for length in range(len(path) + 1)}
        values = {}
        pending: list[tuple[Path, Any]] = [((), point)]
        while pending:
            path, value = pending.pop()
            if path not in known:
                raise ValueError(f"points_to_evaluate has {_name(path)!r}, which is not in the space.")
            if path in self._paths:
                values[_name(path)] = value
            elif isinstance(value, Mapping | list | tuple):
                branches = value.items() if isinstance(value, Mapping) else enumerate(value)
                pending += [((*path, key), branch) for key, branch in branches]
        return values


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _parameter(name: str, domain: sample.Domain) -> Parameter:
    if isinstance(domain, sample.Categorical):
        if any(isinstance(leaf, sample.Domain) for _, leaf in leaves(domain.categories)):
            raise ValueError(f"{name}: AROSearch cannot search a domain inside a choice.")
        return Parameter(name, choices=tuple(domain.categories))
    sampler, step = domain.get_sampler(), None
    if isinstance(sampler, sample.Quantized):
        sampler, step = sampler.get_sampler(), sampler.q
    bounded = isinstance(sampler, sample.Uniform | sample.LogUniform)
    if not (bounded and isinstance(domain, sample.Float | sample.Integer)):
        raise ValueError(f"{name}: AROSearch needs bounds. Use a uniform, loguniform, randint or choice domain.")
    integer = isinstance(domain, sample.Integer)
    low, high = domain.lower, domain.upper
    if integer and step in (None, 1):
        high -= 1  # Tune leaves the upper bound out, unless it rounds to a coarser step.
    elif step:
        low, high = math.ceil(round(low / step, 9)) * step, math.floor(round(high / step, 9)) * step
    return Parameter(name, low, high, isinstance(sampler, sample.LogUniform), integer, step)
