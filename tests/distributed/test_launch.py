"""That `Job` cannot pass a run which went wrong."""

import pytest

from tests.distributed.launch import Job


def test_no_result_can_be_read_if_a_rank_fails_after_saving(tmp_path):
    job = Job("failing", 2, ["late"], tmp_path)
    assert len(list(tmp_path.glob("late.*.pt"))) == 2
    with pytest.raises(AssertionError, match=r"exit codes were \[0, 3\]"):
        job["late"]
