"""The declaration of every option, from which the parser and all option docs are generated."""

from dataclasses import dataclass, field, fields
from math import inf
from pathlib import Path
from typing import Any, Literal, Self

from bids_app.errors import ParameterValueError
from bids_app.parameters import apply_presets, convert_parameter, document_parameters

Stage = Literal["anat", "func", "dwi"]
STAGES: tuple[Stage, ...] = ("anat", "func", "dwi")
CORRECTIONS: dict[Stage, set[str]] = {"func": {"fieldmaps", "slicetiming"}, "dwi": {"fieldmaps"}}
PREFIXES = {"participant_label": "sub-", "session_label": "ses-", "task_id": "task-"}
# Inclusive (minimum, maximum) of each numeric option.
RANGES = {
    **dict.fromkeys(["nprocs", "omp_nthreads", "mem", "repeats"], (1, inf)),
    **dict.fromkeys(["dummy_scans", "fd_threshold", "max_mean_fd", "min_minutes"], (0, inf)),
    **dict.fromkeys(["permutations", "tune"], (0, 10**6)),
    "random_seed": (0, 2**31 - 1),
    "smoothing": (0, 30),
    "trim": (0, 0.9),
    "min_coverage": (0, 1),
    "streamlines": (1, 10**9),
    "folds": (2, inf),
}


PARTICIPANT_PRESETS: dict[str, dict[str, Any]] = {
    "dsbgm": {"smoothing": 8.0, "confounds": ("dsbgm",), "fd_threshold": 0.0, "signal": "mean"},
    "bebop": {"registration": "affine", "confounds": ("none",), "fd_threshold": 0.0, "trim": 0.2},
}
GROUP_PRESETS: dict[str, dict[str, Any]] = {"paper": {"adjust": "none"}}


def option(
    default: Any,
    help_text: str,
    *aliases: str,
    affected_stages: tuple[Stage, ...] = (),
    off: str | None = None,
    show_default: bool = True,
    **argparse_keywords: Any,
) -> Any:
    """Declare a dataclass field that is also a command-line option.

    Parameters
    ----------
    default : object
        Default value.
    help_text : str
        Description for `--help`, the manual and the class docstring.
    *aliases : str
        Additional flags.
    affected_stages : tuple of str
        Stages whose results, and therefore cache keys, depend on the option.
    off : str, optional
        Arguments that `false` or `[]` stands for in a `--config` file.
    show_default : bool
        Whether to append the default value to the help text.
    **argparse_keywords
        Passed to `ArgumentParser.add_argument`.
    """
    metadata = {
        "help": help_text,
        "aliases": aliases,
        "affected_stages": affected_stages,
        "off": off,
        "show_default": show_default,
        "argparse_keywords": argparse_keywords,
    }
    return field(default=default, metadata=metadata)


def get_option_flag(name: str) -> str:
    """Return the long command-line flag of a parameter."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options common to both levels. Labels are stored without `sub-`, `ses-` or `task-`."""

    bids_dir: Path = field(metadata={"help": "Root of a raw or derivatives BIDS dataset."})
    output_dir: Path = field(metadata={"help": "Output directory for derivatives and reports."})

    participant_label: tuple[str, ...] = option((), "Participants to process.", metavar="LABEL")
    session_label: tuple[str, ...] = option((), "Sessions to process.", metavar="LABEL")
    task_id: tuple[str, ...] = option((), "Tasks whose BOLD runs are processed.", metavar="TASK")
    bids_filter_file: Path | None = option(
        None, "JSON file of pybids filters, under the keys t1w, bold, dwi and fmap."
    )
    derivatives: tuple[Path, ...] = option((), "Additional derivatives datasets to read.", "-d")
    atlas: tuple[str, ...] = option(
        (),
        "Atlases: DK82, HOAAL132, a TemplateFlow name such as Schaefer200, or the path of a label "
        "image with a lookup table of the same name. By default DK82; at the group level, the "
        "atlas of the available connectomes.",
    )
    nprocs: int | None = option(
        None,
        "Maximum number of CPUs; by default, the job's allocation.",
        "--n-cpus",
        "--nthreads",
        metavar="N",
    )
    omp_nthreads: int | None = option(
        None, "Threads per participant or fold; by default, CPUs divided by workers.", metavar="N"
    )
    mem: int | None = option(
        None,
        "Memory limit in MB, or on the command line with a unit (8G); by default, the job's "
        "allocation.",
        "--mem-mb",
    )
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "Compute device; auto selects CUDA if available."
    )
    work_dir: Path | None = option(
        None, "Working directory for intermediate files; by default, .work in OUTPUT_DIR.", "-w"
    )
    random_seed: int = option(
        0, "Random seed for tractography, cross-validation and training.", affected_stages=("dwi",)
    )
    skip_bids_validation: bool = option(
        False, "Also read files whose names are not BIDS-compliant.", "--skip-bids-validator"
    )
    use_plugin: Path | None = option(
        None, "YAML file with a nipype plugin and its plugin_args, to submit jobs to a cluster."
    )
    reports_only: bool = option(False, "Regenerate the reports from existing results.")
    dry_run: bool = option(
        False, "List the planned processing and input errors without writing files."
    )
    verbose: bool = option(False, "Show debug messages and tracebacks.", "-v")

    def __post_init__(self) -> None:
        for parameter in fields(self):
            name = parameter.name
            value = convert_parameter(name, getattr(self, name), parameter.type)
            if name in PREFIXES:
                value = tuple(dict.fromkeys(label.removeprefix(PREFIXES[name]) for label in value))
            if name in RANGES and value is not None:
                _check_range(name, value, *RANGES[name])
            object.__setattr__(self, name, value)

    @classmethod
    def from_preset(cls, **options: Any) -> Self:
        """Create settings with `preset` among the `options`. Equivalent to the constructor."""
        return cls(**options)

    @property
    def local_device(self) -> str:
        """The device of this process. With `use_plugin`, only the jobs need a GPU."""
        return "auto" if self.use_plugin and self.device == "cuda" else self.device

    @property
    def work_directory(self) -> Path:
        """The working directory for intermediate files."""
        return self.work_dir or self.output_dir / ".work"


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        bounds = f"at least {low}" if high == inf else f"from {low} to {high}"
        raise ParameterValueError(
            f"{name} ({get_option_flag(name)}) must be {bounds}, got {value}."
        )


@document_parameters
@apply_presets(PARTICIPANT_PRESETS)
@dataclass(frozen=True, kw_only=True)
class ParticipantSettings(Settings):
    """Options of the participant level, which computes connectomes from MRI.

    Each parameter is the command-line option of the same name. Paths may be strings, and one
    string may stand for a sequence of one. `preset` changes the defaults of other parameters.

    Parameters
    ----------
    {parameters}

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid. Both are also a `ConnectomapError` with exit code 2.

    Examples
    --------
    >>> settings = ParticipantSettings(bids_dir="study", output_dir="results", task_id="rest")
    >>> settings.task_id
    ('rest',)
    >>> ParticipantSettings(preset="dsbgm", bids_dir="in", output_dir="out").smoothing
    8.0
    """

    preset: Literal["default", "dsbgm", "bebop"] = option(
        "default", "Preprocessing as published for a model. Explicit options take precedence."
    )
    anat_only: bool = option(False, "Run only the anatomical workflow.")
    atlas_space: str | None = option(
        None, "Template space of an atlas file whose name has no space- entity."
    )
    registration: Literal["nonlinear", "affine"] = option(
        "nonlinear", "Transform model for spatial normalization.", affected_stages=STAGES
    )
    template: str = option(
        "MNI152NLin2009cAsym", "Template for spatial normalization.", affected_stages=STAGES
    )
    ignore: tuple[Literal["fieldmaps", "slicetiming", "dwi", "func"], ...] = option(
        (), "Modalities or corrections to skip."
    )
    dummy_scans: int | None = option(
        None,
        "Number of initial non-steady-state volumes to discard; by default, detected.",
        affected_stages=("func",),
        off="0",
    )
    confounds: tuple[str, ...] = option(
        ("default",),
        "Confounds to regress out: a strategy by nilearn's or XCP-D's name, or its components. By "
        "default, 24 motion parameters and five CompCor components each for white matter and CSF.",
        affected_stages=("func",),
        metavar="STRATEGY",
        off="none",
        show_default=False,
    )
    regress_task: bool = option(
        False, "Also regress out the task events in events.tsv.", affected_stages=("func",)
    )
    fd_threshold: float = option(
        0.5,
        "Censor volumes whose framewise displacement exceeds this threshold in mm, and intensity "
        "outliers; 0 disables censoring.",
        affected_stages=("func",),
        metavar="MM",
        off="0",
    )
    bandpass: tuple[float, float] = option(
        (0.01, 0.16),
        "Band-pass filter cutoffs in Hz; a cutoff of 0 is disabled.",
        affected_stages=("func",),
        metavar=("LOW", "HIGH"),
        off="0 0",
    )
    smoothing: float = option(
        0.0,
        "FWHM of the Gaussian spatial smoothing kernel, in mm.",
        affected_stages=("func",),
        metavar="MM",
        off="0",
    )
    depth: Literal["modified-band", "band", "fraiman-muniz", "projection", "distance"] = option(
        "modified-band",
        "Functional depth measure for ranking a region's voxel time series.",
        affected_stages=("func",),
    )
    trim: float | None = option(
        None,
        "Fraction of each region's lowest-depth voxels to discard; by default, only outliers.",
        affected_stages=("func",),
        metavar="FRACTION",
        off="0",
    )
    signal: Literal["trimmed", "mean"] = option(
        "trimmed", "Regional time series used for FC and the models.", affected_stages=("func",)
    )
    min_coverage: float = option(
        0.5,
        "Minimum fraction of a region's volume that the scan covers; regions below it are n/a.",
        affected_stages=("func", "dwi"),
        metavar="FRACTION",
        off="0",
    )
    streamlines: int | None = option(
        None,
        "Number of streamlines to seed; by default, enough for a reproducible SC.",
        affected_stages=("dwi",),
        metavar="N",
    )
    save: tuple[Literal["bold", "preproc", "tractogram"], ...] = option(
        (),
        "Optional large outputs. bold: the denoised BOLD series in template space. preproc: the "
        "corrected BOLD and DWI series, under fMRIPrep's and QSIPrep's names. tractogram: the "
        "streamlines.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.bandpass
        if not (0 <= low < (high or inf) and high < inf):
            raise ParameterValueError(
                f"bandpass (--bandpass) takes LOW then HIGH, in Hz, got {self.bandpass}."
            )

    def get_stage_options(self, stage: Stage) -> dict[str, Any]:
        """Return the options that change the results of `stage`."""
        options = {
            parameter.name: getattr(self, parameter.name)
            for parameter in fields(self)
            if stage in parameter.metadata.get("affected_stages", ())
        }
        if stage in CORRECTIONS:
            options["ignore"] = tuple(sorted(CORRECTIONS[stage] & set(self.ignore)))
        return options


@document_parameters
@apply_presets(GROUP_PRESETS)
@dataclass(frozen=True, kw_only=True)
class GroupSettings(Settings):
    """Options of the group level, which trains and evaluates models on connectomes.

    Each parameter is the command-line option of the same name. Paths may be strings, and one
    string may stand for a sequence of one. `preset` changes the defaults of other parameters.

    Parameters
    ----------
    {parameters}

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid. Both are also a `ConnectomapError` with exit code 2.

    Examples
    --------
    >>> settings = GroupSettings(
    ...     bids_dir="study", output_dir="results", target="diagnosis", covariates=["age", "sex"]
    ... )
    >>> settings.covariates
    ('age', 'sex')
    """

    preset: Literal["default", "paper"] = option(
        "default", "Recommended model configurations, or the published ones."
    )
    target: str | None = option(
        None,
        "Phenotype to test and predict, or session for change between sessions.",
        metavar="COLUMN",
    )
    exclude: tuple[str, ...] = option(
        (), "Participants or scans to exclude, such as 01 or sub-02_ses-1.", metavar="LABEL"
    )
    max_mean_fd: float = option(
        0.55,
        "Exclude runs whose mean framewise displacement exceeds this, in mm.",
        metavar="MM",
        off="inf",
    )
    min_minutes: float = option(
        3.0,
        "Exclude scans with fewer minutes retained after censoring.",
        metavar="MINUTES",
        off="0",
    )
    sc_measure: Literal["auto", "count", "density", "weight", "meanlength", "meanfa"] = option(
        "auto",
        "Edge measure of SC: streamline count, count per region volume, SIFT2-like weight, mean "
        "length or mean FA. auto selects the count, if available.",
    )
    contrast: tuple[str, str] | None = option(
        None, "Compare only these two classes of the target.", metavar=("CASE", "CONTROL")
    )
    interaction: str | None = option(
        None,
        "Test whether the change with the target, such as session, depends on this phenotype.",
        metavar="COLUMN",
    )
    covariates: tuple[str, ...] = option((), "Phenotypes to adjust for.", metavar="COLUMN")
    adjust: Literal["auto", "none"] = option(
        "auto",
        "Whether to adjust for site, mean FD, scan duration, missing regions and lack of a T1w, "
        "where they are available. By default auto, and none under --preset paper.",
        off="none",
        show_default=False,
    )
    site: str | None = option(
        None,
        "Phenotype that names the site or scanner. By default a column named site, site_id, "
        "scanner, center or centre.",
        metavar="COLUMN",
    )
    keep_together: str | None = option(
        None,
        "Grouping variable (family, site): participants with one value stay in one fold.",
        metavar="COLUMN",
    )
    models: tuple[str, ...] = option(
        (),
        "Models to train: dsbgm, dsbgm-network, bebop, baselines, ablations, all, or model names; "
        "none for the statistics alone. By default dsbgm, and bebop if time series are "
        "available.",
        metavar="MODEL",
        off="none",
    )
    modalities: tuple[Literal["fc", "sc"], ...] = option(
        ("fc",),
        "Connectomes from which DSBGM predicts the target: fc, or fc sc. A scan without SC is "
        "predicted from its FC.",
    )
    folds: int | None = option(
        None,
        "Number of cross-validation folds. By default 5, or one for each site if --keep-together "
        "names the site.",
        metavar="N",
    )
    repeats: int | None = option(
        None,
        "Number of cross-validation repeats. By default 2 (1 from 500 participants), and 5 if "
        "the permutation test is inconclusive.",
        metavar="N",
    )
    permutations: int = option(
        1000,
        "Number of permutations in permutation tests; 0 skips the tests.",
        metavar="N",
        off="0",
    )
    tune: int = option(
        0,
        "Number of hyperparameter search trials, within the training set.",
        metavar="TRIALS",
        off="0",
    )
    analysis_label: str | None = option(
        None, "Name of the analysis directory; by default, the target.", metavar="LABEL"
    )
    apply: Path | None = option(
        None, "Apply the models of this saved analysis instead of training.", metavar="ANALYSIS_DIR"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if "fc" not in self.modalities:
            raise ParameterValueError(
                f"modalities (--modalities) takes fc, or fc sc, got {self.modalities}."
            )
