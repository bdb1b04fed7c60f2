"""Wall time to the test error of a tuned random initialization, `initialize` included.

    python -m benchmarks.time_to_target [CASE or FAMILY ...] [--sides auto auto+muon ...]

Errors depend only on the seeds, so they are cached in benchmarks/.cache and can be computed on a
loaded machine with --errors-only. Times are measured again in every run. After changing a method
or an optimizer, pass --fresh.
"""

import argparse
from collections import defaultdict
from itertools import chain
from statistics import geometric_mean

import torch

from benchmarks.cases import CASES
from benchmarks.protocol import Benchmark, Variant, measure_costs
from benchmarks.reporting import print_header, print_row

BASELINE_NAME = "random"
# Below this many multiply-adds in a matrix product, bfloat16 is slower than float32 on a CPU.
MIN_BFLOAT16_OPERATIONS = 128**3


def patch_muon_precision():
    """Make Muon use the faster of bfloat16 and float32, by replacing `Tensor.bfloat16`.

    Muon always casts to bfloat16, which is faster only for large matrices on a CPU with bfloat16
    instructions.
    """
    has_native_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    cast_to_bfloat16 = torch.Tensor.bfloat16

    def cast_if_faster(matrix):
        is_large = matrix.numel() * min(matrix.shape) >= MIN_BFLOAT16_OPERATIONS
        return cast_to_bfloat16(matrix) if has_native_bfloat16 and is_large else matrix.clone()

    torch.Tensor.bfloat16 = cast_if_faster


def run_case(case_name, variant_names, arguments):
    """Print one row per variant, and return a dict from variant name to `Cost`.

    Args:
        case_name: A key of `CASES`.
        variant_names: The variants to run. The first is `BASELINE_NAME`.
        arguments: The parsed command line.
    """
    case = CASES[case_name]
    benchmark = Benchmark(case_name, case)
    variants = [Variant(benchmark, name) for name in variant_names]
    if arguments.fresh:
        for variant in variants[1:]:
            variant.cached_errors.clear()
    costs = measure_costs(benchmark, variants, 0 if arguments.errors_only else arguments.rounds)
    baseline_cost = costs[0]
    for variant, cost in zip(variants, costs, strict=True):
        final_error = ""
        if variant.name in (BASELINE_NAME, *arguments.final) or not cost.reached_target:
            final_error = f"{variant.compute_test_error(case.max_steps):.4f}"
        initial_error = f"{variant.compute_test_error(0):.3f}"
        speedup = f"{baseline_cost.value / cost.value:.2f}" if cost.reached_target else "never"
        print_row(case_name, variant.name, initial_error, final_error, f"{cost.value:.3g}", speedup)
    return dict(zip(variant_names, costs, strict=True))


def print_summary(costs_by_case, variant_names, reference_names):
    """Print the geometric mean speedup of each variant, for each group of cases.

    Args:
        costs_by_case: Maps each case name to the result of `run_case`.
        variant_names: The variants to print a column for.
        reference_names: In each case, speedups are relative to the fastest of these variants.
    """
    groups = defaultdict(list)
    for case_name, costs in costs_by_case.items():
        case = CASES[case_name]
        subset = "held out" if case.is_held_out else "development"
        for group_name in (f"{case.family}, {subset}", case.family, subset, "all"):
            groups[group_name].append(costs)
    print()
    print_header(f"Speedup over {' or '.join(reference_names)}", *variant_names)
    for group_name, group_costs in sorted(groups.items()):
        cells = []
        for name in variant_names:
            speedup = geometric_mean(
                min(costs[reference].value for reference in reference_names) / costs[name].value
                for costs in group_costs
            )
            unreached_count = sum(not costs[name].reached_target for costs in group_costs)
            suffix = f" ({unreached_count} never)" if unreached_count else ""
            cells.append(f"{speedup:.2f}{suffix}")
        print_row(f"{group_name}: {len(group_costs)}", *cells)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument(
        "--sides",
        dest="variants",
        nargs="*",
        default=["auto"],
        help="variants to run, each METHOD[+OPTIMIZER][@]; @ turns learning-rate tuning off",
    )
    parser.add_argument(
        "--final",
        nargs="*",
        default=["auto", "auto+muon"],
        help="variants whose error at the largest budget, B, is always computed",
    )
    parser.add_argument("--errors-only", action="store_true", help="count steps, not seconds")
    parser.add_argument("--fresh", action="store_true", help="discard the variants' cached errors")
    parser.add_argument("--rounds", type=int, default=3, help="timings to take the median of")
    parser.add_argument(
        "--against",
        nargs="*",
        default=[],
        help="further reference variants; a,b means the faster of a and b",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    torch.set_flush_denormal(True)
    patch_muon_precision()
    reference_groups = [group.split(",") for group in (BASELINE_NAME, *arguments.against)]
    variant_names = list(
        dict.fromkeys([BASELINE_NAME, *arguments.variants, *chain(*reference_groups)])
    )

    unit = "Steps" if arguments.errors_only else "Seconds"
    print_header("Case", "Variant", "Error at step 0", "Error at B", f"{unit} to target", "Speedup")
    costs_by_case = {
        case_name: run_case(case_name, variant_names, arguments)
        for case_name, case in CASES.items()
        if not arguments.cases or {case_name, case.family} & set(arguments.cases)
    }
    for reference_names in reference_groups:
        print_summary(costs_by_case, arguments.variants, reference_names)


if __name__ == "__main__":
    main()
