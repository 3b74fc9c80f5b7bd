"""Print the table of docs/variational.md: `python -m benchmarks.variational`."""

import warnings

import bayesuq as bq
from benchmarks.posteriors import REFERENCES, against_reference, load

METHODS = ("mean_field", "full_rank", "pathfinder")


def main() -> None:
    warnings.simplefilter("ignore", bq.InferenceWarning)
    print("| Posterior |", " | ".join(f"`{method}`" for method in METHODS), "|")
    print("|---" * (len(METHODS) + 1) + "|")
    for name in REFERENCES:
        cells = []
        for method in METHODS:
            posterior = bq.fit(*load(name), method, progress=False)
            errors, ratios = against_reference(name, posterior.draws)
            spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
            cells.append(f"{errors.max():.2f}; {spread}; {posterior.diagnostics.verdict}")
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
