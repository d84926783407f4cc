"""Run with `python -m recipes.compare`, and name studies to run only those. Other options go to every run."""

import argparse
import logging
import warnings
from pathlib import Path

from recipes.compare import dashboard, studies, toys
from recipes.compare.runs import Options
from recipes.tables import print_table

STUDIES = {
    "surfaces": toys.surfaces,
    "depth": toys.depth,
    "wasserstein": studies.wasserstein,
    "sngan": studies.sngan,
    "classifier": studies.classifier,
    "dashboard": dashboard.panels,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"any of {', '.join(STUDIES)}; by default, all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--directory", type=Path, default=Path("runs/compare"), help="for the tables and figures")
    options, overrides = parser.parse_known_args()
    if unknown := [name for name in options.studies if name not in STUDIES]:
        parser.error(f"no study is named {unknown[0]!r}; choose among {', '.join(STUDIES)}")
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    options.directory.mkdir(parents=True, exist_ok=True)
    for name in options.studies or STUDIES:
        text = print_table(name, STUDIES[name](Options(range(options.seeds), options.directory, overrides)))
        (options.directory / f"{name}.md").write_text(text, encoding="utf-8")
    print(f"\nThe tables and figures are in {options.directory}.")


if __name__ == "__main__":
    main()
