"""Which random forest best tells three species of penguin apart: one fit for each row of settings.csv."""

from pathlib import Path

import pandas as pd
from fetch import fetch
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score

from ensue import EnsueError, Handle, out, task

DATA = Path("data/penguins.csv")
MEASURES = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]

if not DATA.exists():
    fetch(DATA)


@task
def penguins(csv: Path) -> pd.DataFrame:
    return pd.read_csv(csv, usecols=["species", *MEASURES]).dropna()


@task
def fit(birds: pd.DataFrame, trees: int, depth: int) -> dict[str, float]:
    forest = RandomForestClassifier(trees, max_depth=depth, random_state=0)
    scores = cross_val_score(forest, birds[MEASURES], birds.species)
    print(f"accuracy in each fold: {scores.round(3)}")
    return {"trees": trees, "depth": depth, "accuracy": float(scores.mean()), "spread": float(scores.std())}


@task
def sweep(sheet: Path) -> dict[str, Handle]:
    """Returning handles adds their tasks to the graph. The result is then this dict, with their values in it."""
    kinds = {"name": str, "trees": int, "depth": int}
    rows = pd.read_csv(sheet, dtype=kinds, keep_default_na=False, skipinitialspace=True)
    if not set(kinds) <= set(rows) or not rows.name.is_unique:
        raise EnsueError(f"{sheet} must start with the line name,trees,depth and give each row its own name")
    return {row.name: fit(birds, row.trees, row.depth).options(name=f"fit[{row.name}]") for row in rows.itertuples()}


@task
def table(fits: dict[str, dict[str, float]], csv: Path) -> None:
    scores = pd.DataFrame.from_dict(fits, orient="index").sort_values("accuracy", ascending=False, kind="stable")
    scores.round(4).to_csv(csv, index_label="name")


@task
def plot(csv: Path, png: Path) -> None:
    from matplotlib import pyplot

    scores = pd.read_csv(csv, dtype={"name": str}, keep_default_na=False)[::-1]
    figure, axes = pyplot.subplots(figsize=(6, 3.5), layout="constrained")
    axes.errorbar(scores.accuracy, scores.name, xerr=scores.spread, fmt="o")
    axes.set_xlabel("Accuracy over five folds, mean and standard deviation")
    figure.savefig(png)


birds = penguins(DATA)
plot(table(sweep(Path("settings.csv")), out("build/scores.csv")), out("build/scores.png"))
