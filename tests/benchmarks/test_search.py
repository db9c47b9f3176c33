"""The generator, and the search's logic on figures that are made up."""

import sys
from collections import Counter
from pathlib import Path

import pytest
from support import jobs

from benchmarks import search
from benchmarks.comparison import CARD_PRECISION, PAGE, Measure, Result, smallest_card
from benchmarks.comparison_table import as_text
from benchmarks.programs import find_program, phases
from benchmarks.programs.csv_device import write_csv
from benchmarks.programs.generator import ALLOCATIONS, Recipe, generate
from benchmarks.units import GIB, MIB


def result(program, ours, limit=100, measure=Measure.DRIVER):
    return Result(str(program), measure, {"default": 50, "gpumem": ours}, limit)


def kinds(recipe):
    return [type(phase) for phase in generate(recipe)]


def alone(*arguments, seed="0", **options):
    env = {"PYTHONPATH": str(jobs.ROOT), "PYTHONHASHSEED": seed}
    return jobs.run([sys.executable, "-m", "benchmarks.programs", *arguments], env=env, **options)


@pytest.mark.parametrize("name", ["seed-7", "seed-7+3+12", "seed-0:0", "seed-7+3:0,2"])
def test_a_recipe_is_written_as_it_is_read(name):
    assert str(Recipe.parse(name)) == name


def test_a_recipe_gives_the_same_trace_in_every_process():
    for hash_seed in ("1", "2"):
        alone("seed-5+1", "--csv", f"{hash_seed}.csv", seed=hash_seed)
    assert Path("1.csv").read_text() == Path("2.csv").read_text()
    assert Path("1.csv").read_text().count("alloc") > 10


def test_seeds_differ_and_cover_every_phase():
    programs = [generate(Recipe(seed)) for seed in range(100)]
    assert len(set(programs)) == 100
    every_phase = {each for each in vars(phases).values() if hasattr(each, "run")} - {phases.Phase}
    assert {type(phase) for program in programs for phase in program} == every_phase


def test_most_mutations_change_a_program_but_not_its_outline():
    mutants = [Recipe(seed, (0,)) for seed in range(100)]
    changed = [each for each in mutants if generate(each) != generate(Recipe(each.seed))]
    alike = [each for each in changed if kinds(each) == kinds(Recipe(each.seed))]
    assert len(changed) > 50
    assert len(alike) > len(changed) / 2


def test_a_generated_program_is_short_and_frees_all_that_it_allocates():
    for seed in range(40):
        write_csv(find_program(f"seed-{seed}").body, Path("case.csv"))
        rows = [line.split(",") for line in Path("case.csv").read_text().splitlines()[1:]]
        operations = Counter(row[0] for row in rows)
        assert 0 < operations["alloc"] == operations["free"] < 5 * ALLOCATIONS, seed
        assert min(int(row[2]) for row in rows) > 0, seed


@pytest.mark.parametrize("need", [2 * MIB, 154 * MIB, 5 * GIB + PAGE, 8 * GIB])
def test_the_smallest_card_fits_and_is_close_to_the_need(need):
    tried = []

    def peak_on(card):
        tried.append(card)
        return card if card >= need else None

    card = smallest_card(peak_on, too_small=0, enough=8 * GIB)
    assert need <= card <= need * (1 + CARD_PRECISION)
    assert len(tried) <= (1 if need == 8 * GIB else 13)


def test_the_worst_are_those_furthest_over_their_own_limits():
    results = [result("a", 150), result("b", 900, 1000), result("c", 30, 10)]
    results.append(result("d", 999, measure=Measure.FIT))
    assert [each.program for each in search.worst(results, Measure.DRIVER, 2)] == ["c", "a"]


def test_only_mutations_that_widen_the_gap_are_kept():
    def measure(recipe):
        if 2 in recipe.mutations:
            return None
        return result(recipe, 100 + sum(1 if each % 2 else -1 for each in recipe.mutations))

    found = Recipe.parse(search.worsen(result("seed-7", 100), measure, mutations=12).program)
    assert len(found.mutations) > 1
    assert all(each % 2 for each in found.mutations)


def test_shrinking_leaves_the_phases_that_the_miss_needs():
    recipe = next(Recipe(seed) for seed in range(100) if len(generate(Recipe(seed))) > 5)

    def measure(smaller):
        return result(smaller, 195 if {0, 4} <= set(smaller.only) else 150)

    assert search.shrink(result(recipe, 200), measure).program == f"{recipe}:0,4"


def test_a_figure_at_its_limit_meets_it_and_one_above_does_not():
    lines = as_text([result("at", 100), result("above", 100.01)]).splitlines()
    assert [line.split() for line in lines[1:4]] == [
        ["program", "default", "gpumem", "limit", "gpumem/limit", "target"],
        ["at", "50", "100", "100", "1.000", "met"],
        ["above", "50", "100", "100", "1.000", "MISSED"],
    ]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["programs", "seed-x"], "is not a program"),
        (["programs", "seed-1:99"], "phases are numbered 0 to"),
        (["search", "--seeds", "0"], "at least 1"),
        (["search", "--mutations", "-1"], "at least 0"),
    ],
)
def test_bad_options_are_refused(arguments, complaint):
    assert complaint in jobs.run([jobs.ROOT / "scripts/benchmark", *arguments], status=2).stderr


def test_a_program_that_calls_pytorch_itself_has_no_csv():
    assert "GPUMEM_TRACE" in alone("queue", "--csv", "queue.csv", status=2).stderr
