"""Gets the models that `--sweep target=...` and `--sweep draft=...` name, for `bench` and `tune`."""

from dataclasses import replace

from buildtool.bench import sweep_parsing
from buildtool.bench.sweep_parsing import Sweep, SweepAxis
from buildtool.errors import SmokeError
from buildtool.models import model_store
from buildtool.targets.project import Project

# Values of a sweep over drafts that name no model, unless the recipe has a model of that name.
DRAFT_KEYWORDS = frozenset({"none", "mtp"})


def obtain_sweep_models(axis: SweepAxis, project: Project | None) -> SweepAxis:
    """Return the sweeps with the file of each model that they name, or the error that says why it can't be had."""
    recipe_models = set(project.models) if project else set()

    def obtain_model(name: str) -> model_store.ModelFile | SmokeError:
        try:
            if project and name in recipe_models:
                return project.obtain_model(name)
            return model_store.obtain_named_model(name)
        except SmokeError as error:
            return error

    sweeps = []
    for sweep in axis:
        models = {name: obtain_model(name) for name in _model_names(sweep, recipe_models)}
        sweeps.append(replace(sweep, models=models))
    return tuple(sweeps)


def _model_names(sweep: Sweep, recipe_models: set[str]) -> list[str]:
    if sweep.name not in sweep_parsing.MODEL_SWEEP_NAMES:
        return []
    keywords = DRAFT_KEYWORDS - recipe_models if sweep.name == "draft" else frozenset()
    return [value for value in sweep.values if value not in keywords]
