"""Compares gpumem with the stock allocators on programs that are not plain training loops.

The status is 1 if a target was missed or a run failed.
"""

import argparse
import json
import sys
from collections.abc import Sequence

from benchmarks import comparison_table, search
from benchmarks.comparison import Measure, Result, compare
from benchmarks.launcher import BUILD, Launcher, RunError
from benchmarks.programs import PROGRAMS, describe_programs, find_program
from benchmarks.programs.generator import Recipe
from benchmarks.stock_cache import StockCache


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    measures = [measure.value for measure in Measure]
    common.add_argument(
        "--measures", nargs="+", choices=measures, default=measures, help="(default: all)"
    )
    common.add_argument("--json", action="store_true", help="print JSON instead of the tables")
    common.add_argument(
        "--no-cache", action="store_true", help="run the stock allocators again, and save nothing"
    )
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    programs = commands.add_parser(
        "programs",
        parents=[common],
        description=__doc__,
        epilog=describe_programs(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    programs.add_argument(
        "programs", nargs="*", default=[*PROGRAMS], metavar="NAME", help="(default: all named)"
    )

    seeds = commands.add_parser("search", parents=[common], description=search.__doc__)
    seeds.add_argument("--seeds", type=int, default=50, metavar="N", help="how many (default: 50)")
    seeds.add_argument("--first-seed", type=int, default=0, metavar="N", help="(default: 0)")
    seeds.add_argument(
        "--worst", type=int, default=3, metavar="N", help="cases for each measure (default: 3)"
    )
    seeds.add_argument(
        "--mutations", type=int, default=20, metavar="N", help="tried on each case (default: 20)"
    )

    options = parser.parse_args(arguments)
    options.measures = [Measure(name) for name in dict.fromkeys(options.measures)]
    if options.command == "search":
        if min(options.seeds, options.worst) < 1 or min(options.first_seed, options.mutations) < 0:
            seeds.error("--seeds and --worst must be at least 1, and the others at least 0")
        numbers = range(options.first_seed, options.first_seed + options.seeds)
        options.programs = [str(Recipe(seed)) for seed in numbers]
    try:
        for name in options.programs:
            find_program(name)
    except ValueError as error:
        programs.error(str(error))
    return options


def _worst_cases(
    launcher: Launcher, results: Sequence[Result], options: argparse.Namespace
) -> list[Result]:
    def refined(start: Result) -> Result:
        def measure(recipe: Recipe) -> Result | None:
            return next(iter(compare(launcher, str(recipe), [start.measure])), None)

        print(f"refining {start.program} for {start.measure.value}", file=sys.stderr)
        result = search.worsen(start, measure, options.mutations)
        return result if result.met else search.shrink(result, measure)

    cases = []
    for measure in options.measures:
        starts = search.worst(results, measure, options.worst)
        cases += search.worst(map(refined, starts), measure, options.worst)
    return cases


def _print_search_summary(results: Sequence[Result], worst: Sequence[Result]) -> None:
    for measure in dict.fromkeys(result.measure for result in worst):
        met = [result.met for result in results if result.measure is measure]
        print(f"\n{measure.value}: {met.count(False)} of {len(met)} seeds miss the target")
        for result in worst:
            if result.measure is measure:
                print(comparison_table.how_to_reproduce(result))


def benchmark(launcher: Launcher, options: argparse.Namespace) -> int:
    """Prints the results, and gives the exit status. One failure does not lose the other rows."""
    results: list[Result] = []
    failed = False
    for number, program in enumerate(options.programs, start=1):
        print(f"[{number}/{len(options.programs)}] {program}", file=sys.stderr)
        try:
            results += compare(launcher, program, options.measures)
        except RunError as error:
            print(f"benchmark: {error}", file=sys.stderr)
            failed = True
    searching = options.command == "search"
    shown = _worst_cases(launcher, results, options) if searching else results
    if options.json:
        print(json.dumps(comparison_table.as_json(shown), indent=2))
    else:
        print(comparison_table.as_text(shown))
        if searching:
            _print_search_summary(results, shown)
    return int(failed or not all(result.met for result in [*results, *shown]))


def main() -> int:
    options = parse_options(None)
    try:
        with Launcher(None if options.no_cache else StockCache(BUILD)) as launcher:
            return benchmark(launcher, options)
    except RunError as error:
        print(f"benchmark: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
