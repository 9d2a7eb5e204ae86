"""The specification of every model that `--models` can name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bids_app.errors import UsageError
from bids_app.models.baselines.mksvm import MultiKernelSVM
from bids_app.models.baselines.neural import ARCHITECTURE_NAMES, NeuralBaseline
from bids_app.models.baselines.tbne import TensorEmbedding
from bids_app.models.baselines.unsigned import POLARITIES
from bids_app.models.bebop.readout import BEBOPReadout
from bids_app.models.dsbgm.config import ABLATIONS, build_config, get_paper_loss_weights
from bids_app.models.dsbgm.estimator import DSBGM
from bids_app.models.estimator import TASKS, ConnectomeEstimator, Task
from bids_app.models.references import Constant, TangentRidge

PHENOTYPE_TASKS: tuple[Task, ...] = ("classification", "regression")


@dataclass(frozen=True)
class ModelSpec:
    """How to build a model, and which analyses it applies to.

    Attributes
    ----------
    estimator : type
        The estimator class.
    groups : tuple of str
        Values of `--models`, other than the model's name, that select it.
    tasks, presets : tuple of str
        The tasks and presets that it supports.
    parameters : dict
        Constructor arguments that define this variant.
    requires_sc : bool
        Whether it applies only to cohorts with SC.
    uses_maps : bool
        Whether its input is BEBOP's directed maps instead of FC.
    accepts_sc : bool
        Whether it can predict a phenotype from measured SC too, in the default preset.
    """

    estimator: type[ConnectomeEstimator]
    groups: tuple[str, ...] = ()
    tasks: tuple[Task, ...] = TASKS
    presets: tuple[str, ...] = ("default", "paper")
    parameters: dict[str, Any] = field(default_factory=dict)
    requires_sc: bool = False
    uses_maps: bool = False
    accepts_sc: bool = False


def _specify_ablation(component: str) -> ModelSpec:
    removes_decoder = component == "reconstruction"
    return ModelSpec(
        DSBGM,
        ("ablations", "all"),
        PHENOTYPE_TASKS if removes_decoder else TASKS,
        ("default",) if component in ("graph", "linear") else ("default", "paper"),
        {"without": (component,)},
        requires_sc=removes_decoder,
        accepts_sc=component == "graph",
    )


BEBOP_MODEL = "bebop"
BASELINES: dict[str, tuple[type[ConnectomeEstimator], tuple[Task, ...], dict[str, str]]] = {
    "tbne": (TensorEmbedding, PHENOTYPE_TASKS, {}),
    "mksvm": (MultiKernelSVM, ("classification",), {}),
    **{
        name: (NeuralBaseline, TASKS if name == "vgae" else PHENOTYPE_TASKS, {"architecture": name})
        for name in ARCHITECTURE_NAMES
    },
}
REFERENCES: dict[Task, tuple[str, ...]] = {
    "classification": ("constant", "tangent-ridge"),
    "regression": ("constant", "tangent-ridge"),
    "reconstruction": ("mean-sc", "tangent-ridge"),
}
MODELS = {
    "dsbgm": ModelSpec(DSBGM, ("ablations", "all"), accepts_sc=True),
    "dsbgm-network": ModelSpec(DSBGM, parameters={"without": ("linear",)}),
    **{f"dsbgm-no-{component}": _specify_ablation(component) for component in ABLATIONS},
    BEBOP_MODEL: ModelSpec(BEBOPReadout, ("all",), PHENOTYPE_TASKS, uses_maps=True),
    **{
        f"{name}-{polarity}": ModelSpec(
            estimator,
            (name, "baselines", "all"),
            tasks,
            parameters=parameters | {"polarity": polarity},
        )
        for name, (estimator, tasks, parameters) in BASELINES.items()
        for polarity in POLARITIES
    },
    "constant": ModelSpec(Constant, tasks=PHENOTYPE_TASKS),
    "mean-sc": ModelSpec(Constant, tasks=("reconstruction",)),
    "tangent-ridge": ModelSpec(TangentRidge),
}


def select_models(
    names: Sequence[str], task: Task, preset: str = "default", has_sc: bool = True
) -> list[str]:
    """Expand the values of `--models` to the applicable models, excluding the references."""
    choices: dict[str, list[str]] = {}
    for name, spec in MODELS.items():
        for choice in (name, *spec.groups):
            choices.setdefault(choice, []).append(name)
    if unknown := [name for name in names if name.lower() not in choices]:
        raise UsageError(
            f"Unknown --models: {', '.join(unknown)}. Choose from {', '.join(sorted(choices))}."
        )
    selected = {model: MODELS[model] for name in names for model in choices[name.lower()]}
    return [
        name
        for name, spec in selected.items()
        if name not in REFERENCES[task]
        and task in spec.tasks
        and preset in spec.presets
        and (has_sc or not spec.requires_sc)
    ]


def has_sc_loss(name: str, preset: str) -> bool:
    """Return whether the model `name` trains a network whose SC loss has a tunable weight."""
    if MODELS[name].estimator is not DSBGM:
        return False
    config = build_config(preset, MODELS[name].parameters.get("without", ()))
    return config.has_network and config.has_decoder


def build_model(
    name: str,
    task: Task,
    *,
    preset: str = "default",
    tune: int = 0,
    device: Any = "cpu",
    random_state: int = 0,
    target: str | None = None,
    modalities: Sequence[str] = ("fc",),
) -> ConnectomeEstimator:
    """Return an unfitted estimator for the model `name`, with those settings that it accepts.

    `target` is the phenotype's name, which determines DSBGM's loss weights.
    """
    spec = MODELS[name]
    model = spec.estimator(task, device=str(device), random_state=random_state, **spec.parameters)
    settings: dict[str, Any] = {
        "preset": preset,
        "tune": tune,
        "loss_weights": get_paper_loss_weights(target),
    }
    if spec.accepts_sc and task in PHENOTYPE_TASKS:
        settings["modalities"] = tuple(modalities)
    return model.set_params(**{key: settings[key] for key in settings.keys() & model.get_params()})
