"""Gets the models that `--sweep target=...` and `--sweep draft=...` name, for `bench` and `tune`."""

from dataclasses import replace

from buildtool.bench import arms
from buildtool.bench.arms import Axis, Sweep
from buildtool.errors import SmokeError
from buildtool.models import files
from buildtool.targets.project import Project

# Values of a sweep over drafts that name no model, unless the recipe has a model of that name.
DRAFT_KEYWORDS = frozenset({"none", "mtp"})


def with_models(axis: Axis, project: Project | None) -> Axis:
    """Return the sweeps with the file of each model that they name, or the error that says why it can't be had."""
    recipe_models = set(project.models) if project else set()

    def obtain_model(name: str) -> files.ModelFile | SmokeError:
        try:
            if project and name in recipe_models:
                return project.obtain_model(name)
            return files.named(name)
        except SmokeError as error:
            return error

    sweeps = []
    for sweep in axis:
        models = {name: obtain_model(name) for name in _model_names(sweep, recipe_models)}
        sweeps.append(replace(sweep, models=models))
    return tuple(sweeps)


def _model_names(sweep: Sweep, recipe_models: set[str]) -> list[str]:
    if sweep.name not in arms.MODELS:
        return []
    keywords = DRAFT_KEYWORDS - recipe_models if sweep.name == "draft" else frozenset()
    return [value for value in sweep.values if value not in keywords]
