"""The participant report lists the input images that were not read."""

from bids_app.io.scans import UnusedImage
from bids_app.io.unused_images import update_unused_images
from bids_app.reports.participant import write_participant_report


def test_write_participant_report_unused_images_are_listed_as_text(tmp_path):
    images = [UnusedImage("sub-01/anat/<b>_T2w.nii", "no step reads it")]
    assert update_unused_images(tmp_path, "sub-01", images)
    assert not update_unused_images(tmp_path, "sub-01", images)
    page = write_participant_report(tmp_path, "sub-01").read_text()
    assert "&lt;b&gt;_T2w.nii</code>: no step reads it." in page
    assert update_unused_images(tmp_path, "sub-01", [])
    assert "Images not used" not in write_participant_report(tmp_path, "sub-01").read_text()
