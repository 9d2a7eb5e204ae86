"""The scans of a participant in fMRIPrep's or QSIPrep's derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bids_app.errors import InvalidDatasetError, MissingInputError, UnusableDataError
from bids_app.io.description import get_pipeline_name
from bids_app.io.discovery.identity import RunMatcher, get_run_name, get_scan_name, get_session_name
from bids_app.io.discovery.layout import NIFTI_EXTENSIONS, BidsFile
from bids_app.io.discovery.raw import RawImages, build_dwi_series, find_nearest_t1w
from bids_app.io.scans import AnatScan, BoldRun, DwiScan, DwiSeries

TEMPLATE_SPACES = ("MNI152NLin2009cAsym", "MNI152NLin6Asym")
ANATOMICAL_SPACES = ("T1w", "ACPC")


@dataclass(frozen=True)
class PreprocessedImages:
    """All of a participant's `files` in one derivatives dataset, and the T1w that may be used.

    `label` distinguishes this pipeline's T1w from another's, since each defines a separate space.
    Lesion masks come from the `raw` dataset.
    """

    files: Sequence[BidsFile]
    t1ws: Sequence[BidsFile]
    raw: RawImages
    template: str
    matcher: RunMatcher
    label: str | None = None

    def find_anatomy(self, scan: BidsFile) -> AnatScan | None:
        """Return the T1w that is aligned with `scan`."""
        space = "ACPC" if scan.has_entities(space="ACPC") else (None, "T1w")
        t1ws = [file for file in self.t1ws if file.has_entities(space=space)]
        if not (t1w := find_nearest_t1w(scan, t1ws)):
            return None
        name = get_session_name(t1w) + (f"_rec-{self.label}" if self.label else "")
        anatomy = AnatScan(name=name, t1w=t1w.image_file, brain_mask=self._find_brain_mask(t1w))
        if raw := self.raw.find_lesion_anatomy(t1w):
            return replace(anatomy, lesion=raw.lesion, lesion_t1w=raw.t1w.path)
        return anatomy

    def build_bold_run(self, versions: Sequence[BidsFile], raw: Sequence[BidsFile] = ()) -> BoldRun:
        """Build a run from its preferred version, with the name and events of its `raw` images."""
        image = self._select_version(versions, (self.template, *TEMPLATE_SPACES, "T1w"))
        if not image.has_entities(space="T1w"):
            anatomy = self.raw.find_lesion_anatomy(image)
        elif not (anatomy := self.find_anatomy(image)):
            raise MissingInputError(
                f"{image.path} is in T1w space, but its desc-preproc_T1w image is not in "
                f"{image.root}. Copy the participant's anat directory too."
            )
        source = image.image_file
        if raw and not source.metadata:  # early versions of fMRIPrep wrote no sidecars
            source = replace(source, metadata=raw[0].image_file.metadata)
        run_key, settings_hash = self.matcher.get_key(image), image.entities.get("hash")
        tables = (
            file.path
            for file in self.files
            if file.has_entities(desc="confounds", extension=".tsv", hash=settings_hash)
            and self.matcher.get_key(file) == run_key
        )
        events = (file.find_associated_file("events", ".tsv") for file in [image, *raw])
        return BoldRun(
            name=get_run_name(raw[0] if raw else image),
            echoes=(source,),
            anatomy=anatomy,
            events=next(filter(None, events), None),
            space=image.space,
            confounds=next(tables, None),
            brain_mask=self._find_brain_mask(image),
        )

    def build_dwi_scan(self, versions: Sequence[BidsFile]) -> DwiScan:
        """Build a scan from a session's preprocessed series."""
        selected = self._select_version(versions, ANATOMICAL_SPACES)
        space, resolution = selected.entities["space"], selected.entities.get("res")
        series = [file for file in versions if file.has_entities(space=space, res=resolution)]
        scan = DwiScan(
            name=get_scan_name(series),
            series=tuple(map(_build_dwi_series, series)),
            anatomy=self.find_anatomy(selected),
            space=space,
        )
        if not scan.anatomy and (raw := self.raw.find_lesion_anatomy(selected)):
            return replace(scan, anatomy=raw, anatomy_is_raw=True)
        return scan

    def _select_version(self, versions: Sequence[BidsFile], spaces: Sequence[str]) -> BidsFile:
        """Return the version in the first of `spaces`; at 2 mm, where there is a choice."""
        by_hash = {version.labels.get("hash"): version.path for version in versions}
        if len(by_hash) > 1:
            raise InvalidDatasetError(
                f"{' and '.join(map(str, by_hash.values()))} are one scan, preprocessed with "
                "different settings. Select one with --bids-filter-file, as in "
                f'{{"{versions[0].suffix}": {{"hash": ["{min(filter(None, by_hash))}", null]}}}}.'
            )
        for space in spaces:
            if candidates := [version for version in versions if version.space == space]:
                return min(candidates, key=lambda file: not file.has_entities(res=("2", "02")))
        available = sorted({version.space or "native space" for version in versions})
        raise UnusableDataError(
            f"{versions[0].path} is in none of the spaces {', '.join(dict.fromkeys(spaces))}, "
            f"only in {', '.join(available)}. Preprocess it into a supported space, provide the "
            "raw data, or, for BOLD in a template space, specify that template with --template."
        )

    def _find_brain_mask(self, image: BidsFile) -> Path | None:
        masks = (
            file
            for file in self.files
            if file.has_entities(desc="brain", suffix="mask", extension=NIFTI_EXTENSIONS)
            and file.path.parent == image.path.parent
        )
        return next((file.path for file in masks if file.matches(image, "desc")), None)


def _build_dwi_series(image: BidsFile) -> DwiSeries:
    """QSIPrep, assumed if no pipeline is named, writes `.bvec` without FSL's flip of x."""
    is_qsiprep = "qsiprep" in (get_pipeline_name(image.root).lower() or "qsiprep")
    return replace(build_dwi_series(image), bvec_convention="voxel" if is_qsiprep else None)
