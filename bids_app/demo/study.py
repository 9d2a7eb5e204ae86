"""Write a raw BIDS study of simulated people, and hand back what is true of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.demo.bold import BoldGroundTruth, compute_slice_times, simulate_bold
from bids_app.demo.dwi import DwiGroundTruth, simulate_dwi
from bids_app.demo.fieldmaps import build_encoding_metadata, simulate_fieldmap
from bids_app.demo.head import Head, simulate_t1w
from bids_app.demo.people import GROUPS, REPETITION_TIME, SimulatedParticipant, simulate_cohort
from bids_app.demo.scanner import Protocol, Slab
from bids_app.imaging.volume import Volume
from bids_app.io.files import write_json, write_text
from bids_app.io.images import write_volume
from bids_app.io.outputs import get_sidecar_path
from bids_app.io.tables import write_table
from bids_app.progress import iterate_with_progress

DESCRIPTION = {
    "Name": "connectomap simulated study",
    "BIDSVersion": "1.10.0",
    "DatasetType": "raw",
    "GeneratedBy": [{"Name": "connectomap-demo"}],
}
COLUMNS = {
    "group": {"Description": "Simulated group", "Levels": {name: name for name in GROUPS}},
    "age": {"Description": "Simulated age", "Units": "year"},
}
README = """\
Simulated scans of no real person, made by connectomap from the MNI152NLin2009cAsym template and the
Desikan-Killiany atlas. Six regions are coupled in patients alone, and coupling between the
hemispheres falls with age.
"""
FIELD_NAME = "field"
STANDARD = Protocol()
COMPLETION_MARKER = "participants.tsv"  # once it is there, the study is whole


@dataclass(frozen=True)
class ParticipantGroundTruth:
    """What is true of one person and of their scans."""

    person: SimulatedParticipant
    head: Head
    bold: BoldGroundTruth | None
    dwi: DwiGroundTruth | None


def simulate_study(
    folder: Path, people: int = 1, protocol: Protocol = STANDARD, *, seed: int = 0
) -> list[ParticipantGroundTruth]:
    """Write `sub-01`, `sub-02` and so on into `folder`: controls are odd and patients even."""
    cohort = simulate_cohort(people, seed=seed, volumes=protocol.volumes)
    randoms = np.random.default_rng(seed).spawn(people)
    participants = [
        _scan(folder / person.participant_id, person, protocol, random)
        for person, random in zip(iterate_with_progress(cohort, "Simulating"), randoms)
    ]
    rows = [(each.participant_id, each.group, each.age) for each in cohort]
    write_json(folder / "dataset_description.json", DESCRIPTION)
    write_text(folder / "README", README)
    write_json(folder / "participants.json", COLUMNS)
    write_table(
        folder / COMPLETION_MARKER, pd.DataFrame(rows, columns=["participant_id", *COLUMNS])
    )
    return participants


def _scan(
    folder: Path, person: SimulatedParticipant, protocol: Protocol, random: np.random.Generator
) -> ParticipantGroundTruth:
    """Write one person's scans. Each has its own random stream, so none depends on another."""
    for_t1w, for_bold, for_dwi, for_field = random.spawn(4)
    head, bold, dwi = Head.sample(random), None, None
    distortion = protocol.phase_encoding if protocol.fieldmap else None
    readout = build_encoding_metadata(protocol.phase_encoding)
    readout |= {"B0FieldSource": FIELD_NAME} if protocol.fieldmap else {}

    def path(datatype: str, ending: str) -> Path:
        return folder / datatype / f"{person.participant_id}_{ending}"

    def save(datatype: str, ending: str, image: Volume, metadata: dict[str, Any]) -> None:
        target = path(datatype, f"{ending}.nii.gz")
        write_volume(target, image, metadata.get("RepetitionTime"))
        write_json(get_sidecar_path(target), metadata)

    if "anat" in protocol.modalities:
        save("anat", "T1w", simulate_t1w(head, for_t1w), {"MagneticFieldStrength": 3})
    if "func" in protocol.modalities:
        slab = Slab.prescribe(head, protocol.voxel_mm, distortion, for_bold)
        image, bold = simulate_bold(slab, person.signals, protocol.motion, for_bold)
        timing = {"RepetitionTime": REPETITION_TIME, "SliceTiming": compute_slice_times(slab)}
        save("func", "task-rest_bold", image, {"TaskName": "rest"} | timing | readout)
    if "dwi" in protocol.modalities:
        slab = Slab.prescribe(head, protocol.voxel_mm, distortion, for_dwi)
        image, dwi = simulate_dwi(
            slab, person.strengths, protocol.directions, protocol.motion, for_dwi
        )
        save("dwi", "dwi", image, readout)
        write_text(path("dwi", "dwi.bval"), _rows(dwi.b_values[None]))
        write_text(path("dwi", "dwi.bvec"), _rows(dwi.fsl_vectors))
    if protocol.fieldmap:
        for ending, image, metadata in simulate_fieldmap(head, protocol, for_field):
            save("fmap", ending, image, metadata | {"B0FieldIdentifier": FIELD_NAME})
    return ParticipantGroundTruth(person, head, bold, dwi)


def _rows(table: np.ndarray) -> str:
    return "".join(" ".join(f"{value:.6g}" for value in row) + "\n" for row in table)
