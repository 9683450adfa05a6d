"""How often flights from New York left late in 2013, by airline and by the hour of the day."""

from pathlib import Path

import pandas as pd
from fetch import fetch

from ensue import out, param, task

if not Path("data").exists():
    fetch(Path("data"))


@task
def flights(csv: Path) -> pd.DataFrame:
    """The flights that took off."""
    return pd.read_csv(csv, usecols=["carrier", "origin", "hour", "dep_delay"]).dropna()


@task
def by_airline(table: pd.DataFrame, minutes: int) -> dict[str, float]:
    # This file is no argument, yet an edit to it reruns the task.
    names = pd.read_csv("data/airlines.csv", index_col="carrier")["name"]
    late = (table.dep_delay > minutes).groupby(table.carrier).mean() * 100
    return late.rename(names).sort_values().round(1).to_dict()


@task
def by_hour(table: pd.DataFrame, minutes: int) -> pd.DataFrame:
    return (table.dep_delay > minutes).groupby([table.hour, table.origin]).mean().unstack() * 100


@task
def chart(airlines: dict[str, float], hours: pd.DataFrame, minutes: int, png: Path) -> None:
    from matplotlib import pyplot

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    pd.Series(airlines).plot.barh(ax=left, xlabel="% of flights")
    hours.plot(ax=right, xlabel="Scheduled hour", ylabel="% of flights")
    figure.suptitle(f"Flights from New York that left over {minutes} minutes late, 2013")
    figure.savefig(png)


minutes = param("minutes", 15)
table = flights(Path("data/flights.csv"))
chart(by_airline(table, minutes), by_hour(table, minutes), minutes, out("build/delays.png"))
