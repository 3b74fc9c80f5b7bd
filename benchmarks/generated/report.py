"""The rates of false `ok` and of false alarm, as a page."""

from pathlib import Path

import jinja2
import pandas as pd
from scipy.stats import binomtest

_MAX_BATCH_GAP = 1e-6
_MAX_SPELLING_GAP = 0.5


def judge(fits: pd.DataFrame) -> pd.DataFrame:
    """The records of `run_trial`, with what each shows."""
    optional = [
        "message",
        "spelling_gap",
        "refusal",
        "batch_gap",
        "new_mean_error",
        "new_sd_factor",
    ]
    fits = fits.reindex(columns=fits.columns.union(optional, sort=False))
    fits["message"] = fits["message"].map(str)
    ok = fits["verdict"] == "ok"
    # Written so that NaN is wrong.
    wrong = ~((fits["mean_error"] <= 0.5) & (fits["sd_factor"] <= 1.5))
    mispredicted = fits["refusal"].isna() & ~(
        (fits["new_mean_error"] <= 0.5) & (fits["new_sd_factor"] <= 1.5)
    )
    accurate = (fits["mean_error"] <= 0.15) & (fits["sd_factor"] <= 1.15)
    paired = (
        ok.groupby([fits["model"].to_numpy(), fits["method"].to_numpy()])
        .transform("sum")
        .to_numpy()
        == 2
    )
    paired = paired & fits["respelt"]
    by_k = fits["message"] == "pareto_k"
    return fits.assign(
        ok=ok,
        wrong=wrong & (fits["verdict"] != "failed"),
        false_ok=ok & (wrong | mispredicted),
        accurate=accurate,
        false_alarm=accurate & (fits["verdict"] == "bad"),
        false_alarm_by_k=accurate & by_k,
        false_alarm_by_r_hat=accurate & fits["message"].str.contains("r_hat"),
        wrong_by_k=wrong & by_k,
        close=~wrong,
        close_alarm=~wrong & (fits["verdict"] == "bad"),
        failed=fits["verdict"] == "failed",
        refused=fits["refusal"].notna(),
        batched=fits["batch_gap"].notna(),
        batch_matters=fits["batch_gap"] > _MAX_BATCH_GAP,
        paired=paired,
        spelling_matters=paired & ~(fits["spelling_gap"] <= _MAX_SPELLING_GAP),
    )


def write_report(fits: pd.DataFrame, folder: Path, seed: int) -> None:
    fits = judge(fits)
    counts = fits.select_dtypes(bool).assign(fits=True)
    template = Path(__file__).with_name("README.md.jinja").read_text()
    page = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        seed=seed,
        models=fits["model"].nunique(),
        structures=fits["structure"].nunique(),
        total=counts.sum(),
        methods=counts.groupby(fits["method"]).sum().sort_values("fits", ascending=False),
        faults=fits[fits["false_ok"] | fits["batch_matters"] | fits["spelling_matters"]],
        rate=_rate,
    )
    (folder / "README.md").write_text(page)


def _rate(count: int, out_of: int) -> str:
    if not out_of:
        return "no cases"
    low, high = binomtest(int(count), int(out_of)).proportion_ci()
    return f"{count} of {out_of}: {count / out_of:.1%} ({low:.1%} to {high:.1%})"
