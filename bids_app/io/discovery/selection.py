"""Selection of each participant's scans. A preprocessed scan takes precedence over its raw form."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from bids_app.errors import InvalidDatasetError, MissingInputError, NothingSelectedError
from bids_app.io.description import get_pipeline_name, read_description
from bids_app.io.discovery.fieldmap_links import warn_about_broken_links
from bids_app.io.discovery.filters import Filters, matches_filter, read_filters
from bids_app.io.discovery.identity import RunKey, RunMatcher, get_session_name, group_by
from bids_app.io.discovery.layout import (
    NIFTI_EXTENSIONS,
    UNSUPPORTED_DATATYPES,
    BidsFile,
    list_files,
    list_participants,
)
from bids_app.io.discovery.preprocessed import PreprocessedImages
from bids_app.io.discovery.raw import (
    ANATOMICAL_SUFFIXES,
    RawImages,
    require_unique_names,
    validate_names,
)
from bids_app.io.discovery.unused import find_incomplete_runs, find_unused_images
from bids_app.io.inheritance import clear_directory_cache
from bids_app.io.names import parse_name
from bids_app.io.scans import AnatScan, BoldRun, DwiScan, ParticipantScans, UnusedImage
from bids_app.settings import ParticipantSettings


@dataclass(frozen=True)
class ScanSelection:
    """Finds the scans that `settings` and the `filters` of `--bids-filter-file` select."""

    settings: ParticipantSettings
    filters: Filters

    @classmethod
    def from_settings(cls, settings: ParticipantSettings) -> "ScanSelection":
        """Check that `BIDS_DIR` is a dataset, and read the filter file."""
        if not (settings.skip_bids_validation or read_description(settings.bids_dir)):
            raise InvalidDatasetError(
                f"{settings.bids_dir} has no dataset_description.json, so it is not the root of a "
                "BIDS dataset. Specify the root, add that file, or use --skip-bids-validation."
            )
        clear_directory_cache()
        return cls(settings, read_filters(settings.bids_filter_file))

    def list_participant_ids(self) -> list[str]:
        """Return the selected participant IDs, with their `sub-` prefix."""
        roots = [self.settings.bids_dir, *self.settings.derivatives]
        ids_by_root = {root: list_participants(root) for root in roots}
        available_ids = sorted(set().union(*ids_by_root.values()))
        requested_ids = [f"sub-{label}" for label in self.settings.participant_label]
        # The raw data may be absent, if their derivatives are present.
        required_roots = self.settings.derivatives or roots
        if empty_roots := [root for root in required_roots if not ids_by_root[root]]:
            raise NothingSelectedError(
                f"{empty_roots[0]} has no sub-* directory. Specify the root of a dataset."
            )
        if unknown_ids := sorted(set(requested_ids) - set(available_ids)):
            raise NothingSelectedError(
                f"{roots[0]} has no {', '.join(unknown_ids)}. Choose among its "
                f"{len(available_ids)} participants: "
                f"{', '.join(available_ids[:10])}{', ...' if available_ids[10:] else ''}."
            )
        return requested_ids or available_ids

    def find_scans(self, participant: str) -> ParticipantScans:
        """Return a participant's selected scans, and the T1w images that they require.

        Parameters
        ----------
        participant : str
            The participant ID, with its `sub-` prefix.

        Returns
        -------
        ParticipantScans
            The scans, and the reason for each image that is not used.
        """
        roots = [self.settings.bids_dir, *self.settings.derivatives]
        datasets = {root: list_files(root, participant) for root in roots}
        raw_images = _select_magnitude_images(datasets[roots[0]], desc=None, space=None)
        raw_bold, raw_dwi = (self._select_series(raw_images, suffix) for suffix in ("bold", "dwi"))
        raw = self._build_raw_images(raw_images, [*raw_bold, *raw_dwi])
        matcher = RunMatcher.from_datasets(map(_select_magnitude_images, datasets.values()))
        raw_runs = {matcher.get_key(run[0]): run for run in group_by(raw_bold, matcher.get_key)}
        raw_dwis = {get_session_name(scan[0]): scan for scan in group_by(raw_dwi, get_session_name)}

        runs: dict[RunKey, BoldRun] = {}
        dwis: dict[str, DwiScan] = {}
        anatomies = [raw.find_anatomy(t1w) for t1w in self._select_sessions(raw.t1ws)]
        roots_with_t1w = [
            root
            for root in roots
            if any(file.has_entities(suffix=ANATOMICAL_SUFFIXES) for file in datasets[root])
        ]
        for root, files in datasets.items():
            images = _select_magnitude_images(files, desc="preproc", echo=None)
            label = _get_pipeline_label(root) if root in roots_with_t1w[1:] else None
            t1ws = self._apply_filter(images, "t1w", suffix="T1w", space=(None, "T1w", "ACPC"))
            preprocessed = PreprocessedImages(
                files, t1ws, raw, self.settings.template, matcher, label
            )
            for versions in group_by(self._select_series(images, "bold"), matcher.get_key):
                key = matcher.get_key(versions[0])
                runs.setdefault(key, preprocessed.build_bold_run(versions, raw_runs.pop(key, ())))
            for versions in group_by(self._select_series(images, "dwi"), get_session_name):
                session_name = get_session_name(versions[0])
                raw_dwis.pop(session_name, None)
                dwis.setdefault(session_name, preprocessed.build_dwi_scan(versions))
            anatomies = anatomies or [
                preprocessed.find_anatomy(t1w) for t1w in self._select_sessions(t1ws)
            ]

        all_runs = [*runs.values(), *map(raw.build_bold_run, raw_runs.values())]
        all_dwis = [*dwis.values(), *map(raw.build_dwi_scan, raw_dwis.values())]
        if all_runs or all_dwis or self._requested_tasks:
            anatomies = [run.anatomy for run in all_runs] + [dwi.anatomy for dwi in all_dwis]
        participant_scans = ParticipantScans(
            participant, _deduplicate_anatomies(anatomies), tuple(all_runs), tuple(all_dwis)
        )

        unused = self._check_incomplete_runs(datasets, matcher, has_bold=bool(all_runs))
        if not any(file.has_entities(desc="preproc") for file in datasets[roots[0]]):
            files = datasets[roots[0]] + list_files(roots[0], participant, UNSUPPORTED_DATATYPES)
            selected = {*raw.t1ws, *(raw.fieldmaps or ()), *raw_bold, *raw_dwi}
            unused += find_unused_images(files, selected, participant_scans.scans)
        return replace(participant_scans, unused_images=tuple(unused))

    def require_matches(self, names: Iterable[str]) -> None:
        """Raise if `names` is empty, or has none of the requested sessions or tasks."""
        settings, scan_entities = self.settings, list(map(parse_name, names))
        for key, labels in {"ses": settings.session_label, "task": self._requested_tasks}.items():
            # In a job array, one participant may lack some of the sessions or tasks.
            if labels and not any(entities.get(key) in labels for entities in scan_entities):
                requested = " or ".join(f"{key}-{label}" for label in labels)
                raise NothingSelectedError(
                    f"No selected scan in {settings.bids_dir} has {requested}. Check the "
                    "spelling; --dry-run without that option lists every scan."
                )
        if not scan_entities:
            raise NothingSelectedError(
                f"{settings.bids_dir} has no selected T1w, BOLD or DWI image. Check the filter "
                "file and --ignore. For a dataset of connectomes, run the group level directly."
            )

    @property
    def _requested_tasks(self) -> tuple[str, ...]:
        """The values of `--task-id`; empty if BOLD is not processed."""
        return () if self._is_skipped("func") else self.settings.task_id

    def _is_skipped(self, name: str) -> bool:
        """Return whether `--anat-only` or `--ignore` skips this data type or correction."""
        return self.settings.anat_only or name in self.settings.ignore

    def _check_incomplete_runs(
        self, datasets: dict[Path, list[BidsFile]], matcher: RunMatcher, has_bold: bool
    ) -> list[UnusedImage]:
        """List the runs that fMRIPrep did not resample; raise if that leaves no BOLD run."""
        if self._is_skipped("func"):
            return []
        files = [file for dataset in datasets.values() for file in dataset]
        tasks = {"task": self._requested_tasks} if self._requested_tasks else {}
        references = _select_magnitude_images(files, suffix="boldref", **tasks)
        incomplete = find_incomplete_runs(self._select_sessions(references), files, matcher)
        if incomplete and not has_bold:
            raise MissingInputError(
                f"For {incomplete[0].path}, {incomplete[0].reason}. Run fMRIPrep with --level "
                "full, specify the raw dataset as BIDS_DIR, or use --ignore func."
            )
        return incomplete

    def _build_raw_images(self, images: list[BidsFile], series: list[BidsFile]) -> RawImages:
        t1ws = self._apply_filter(images, "t1w", suffix=ANATOMICAL_SUFFIXES)
        use_fieldmaps = not self._is_skipped("fieldmaps")
        fieldmaps = self._apply_filter(images, "fmap", datatype="fmap") if use_fieldmaps else None
        require_unique_names(t1ws + series)
        if not self.settings.skip_bids_validation:
            validate_names(t1ws + series)
        warn_about_broken_links(fieldmaps or [])
        return RawImages(images, t1ws, fieldmaps)

    def _select_series(self, images: list[BidsFile], suffix: str) -> list[BidsFile]:
        """Return the selected BOLD or diffusion images."""
        datatype, tasks = {"bold": ("func", self.settings.task_id), "dwi": ("dwi", ())}[suffix]
        if self._is_skipped(datatype):
            return []
        matches = self._apply_filter(images, suffix, suffix=suffix, datatype=datatype)
        selected = self._select_sessions(matches)
        return [image for image in selected if not tasks or image.has_entities(task=tasks)]

    def _apply_filter(
        self, images: list[BidsFile], filter_key: str, **entities: object
    ) -> list[BidsFile]:
        expected = self.filters.get(filter_key, {})
        candidates = (image for image in images if image.has_entities(**entities))
        return [image for image in candidates if matches_filter(image.entities, expected)]

    def _select_sessions(self, images: Iterable[BidsFile]) -> list[BidsFile]:
        sessions = self.settings.session_label
        return [file for file in images if not sessions or file.has_entities(session=sessions)]


def _select_magnitude_images(files: Iterable[BidsFile], **entities: object) -> list[BidsFile]:
    entities |= {"extension": NIFTI_EXTENSIONS, "part": (None, "mag")}
    return [file for file in files if file.has_entities(**entities)]


def _get_pipeline_label(root: Path) -> str:
    return re.sub("[^a-z0-9]", "", get_pipeline_name(root).lower()) or "preproc"


def _deduplicate_anatomies(anatomies: Iterable[AnatScan | None]) -> tuple[AnatScan, ...]:
    """Return the unique T1w scans. Raise if two have one name, as their outputs would collide."""
    anatomies_by_name: dict[str, AnatScan] = {}
    for anatomy in filter(None, anatomies):
        if (first := anatomies_by_name.setdefault(anatomy.name, anatomy)) != anatomy:
            raise InvalidDatasetError(
                f"{first.t1w.path} and {anatomy.t1w.path} would both be named {anatomy.name}. Set "
                "a distinct GeneratedBy name in each dataset's dataset_description.json."
            )
    return tuple(anatomies_by_name.values())
