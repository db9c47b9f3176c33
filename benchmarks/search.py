"""Finds the generated programs on which gpumem is furthest behind.

It tries many seeds. For each measure it then mutates the worst programs, keeping each mutation
that widens the gap, and drops the phases that a miss does not need.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from benchmarks.comparison import Measure, Result
from benchmarks.programs.generator import Recipe, generate

# A phase is dropped if at least this share of the excess over the limit remains without it.
KEPT_EXCESS = 0.9

# Takes one measure of a program. None if it does not apply.
Measurer = Callable[[Recipe], Result | None]


def worst(results: Iterable[Result], measure: Measure, count: int) -> list[Result]:
    chosen = (result for result in results if result.measure is measure)
    return sorted(chosen, key=lambda result: -result.ratio)[:count]


def _recipe_of(result: Result) -> Recipe:
    recipe = Recipe.parse(result.program)
    assert recipe is not None
    return recipe


def worsen(start: Result, measure: Measurer, mutations: int) -> Result:
    furthest = start
    for mutation in range(mutations):
        recipe = _recipe_of(furthest)
        mutant = replace(recipe, mutations=(*recipe.mutations, mutation))
        result = measure(mutant) if generate(mutant) != generate(recipe) else None
        if result and result.ratio > furthest.ratio:
            furthest = result
    return furthest


def _without_one_phase(recipe: Recipe) -> Iterator[Recipe]:
    numbers = recipe.only or range(len(generate(recipe)))
    for dropped in reversed(numbers):
        smaller = replace(recipe, only=tuple(number for number in numbers if number != dropped))
        try:
            generate(smaller)
        except ValueError:  # What is left allocates nothing.
            continue
        yield smaller


def shrink(miss: Result, measure: Measurer) -> Result:
    least_ratio = 1 + KEPT_EXCESS * (miss.ratio - 1)
    while True:
        results = map(measure, _without_one_phase(_recipe_of(miss)))
        smaller = next((each for each in results if each and each.ratio >= least_ratio), None)
        if smaller is None:
            return miss
        miss = smaller
