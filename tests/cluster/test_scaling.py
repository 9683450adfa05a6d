"""Which jobs a backlog calls for, and the settings that say how to ask for them."""

import pytest

from ensue.cluster import sbatch, slurm_settings
from ensue.cluster.scaling import OVERHEAD, demand
from ensue.errors import Mistake
from ensue.spec import Resources

G = 1 << 30
USUAL = Resources(4, 8 * G)


def test_small_tasks_share_jobs_and_fill_the_present_ones_first():
    found = demand([Resources()] * 10, {"busy": Resources(0, G), "half": Resources(2, G)}, USUAL)
    assert found.new == [USUAL, USUAL] and found.needed == {"half"}


def test_a_task_that_no_job_has_room_for_gets_one_of_its_size():
    waiting = [Resources(16), Resources(1, 20 * G), Resources(1, 0, 2)]
    found = demand(waiting, {"idle": USUAL}, USUAL)
    assert found.new == [Resources(16, 8 * G), Resources(4, 20 * G + OVERHEAD), Resources(4, 8 * G, 2)]
    assert not found.needed


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 1800), ("1:05", 65), ("04:00:00", 14400), ("2-1", 176400), ("1-0:30", 88200), ("UNLIMITED", None)],
)
def test_times_are_read_as_slurm_writes_them(text, seconds):
    assert slurm_settings.seconds_in(text) == seconds


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"partition": "a"}, "Did you mean queue"),
        ({"queue": "a\n#SBATCH --x"}, "one word"),
        ({"walltime": "4h"}, "04:00:00"),
        ({"memory": 4000}, "with its unit"),
        ({"max_jobs": 0}, "at least 1"),
        ({"options": ["--comment='open"]}, "flags for sbatch"),
    ],
)
def test_a_wrong_setting_is_named(table, complaint):
    with pytest.raises(Mistake, match=complaint):
        slurm_settings.read(table)


def test_a_job_with_gpus_goes_to_their_queue_and_the_time_limit_is_slurms_unless_given():
    settings = slurm_settings.read({"queue": "plain", "gpu-queue": "fast", "account": "lab"})
    plain, fast = (sbatch.script_for(settings, Resources(2, G, gpus), "tls://here:1", "a") for gpus in (0, 1))
    assert "-p plain" in plain and "-p fast" in fast and "-A lab" in plain and "#SBATCH -t" not in plain


def test_without_slurm_the_missing_program_is_named(project):
    project.declare('sh("touch {dst}", dst=out("done"))')
    scripts = project.env["PATH"].partition(":")[0]
    assert "needs SLURM's sbatch" in project.error("run", "--cluster", "slurm", PATH=scripts)
