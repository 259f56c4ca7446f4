import pytest

from fp8train.doctor.runner import Job, run_jobs

pytestmark = pytest.mark.slow


def test_a_crash_an_error_and_a_hang_each_cost_one_job():
    jobs = [
        Job("crash", "os:_exit", (3,)),
        Job("error", "math:sqrt", (-1,)),
        Job("fine", "os:getenv", ("GREETING",)),
    ]
    outcomes = list(
        run_jobs(jobs, seconds=500, seconds_per_job=200, environment={"GREETING": "hi"})
    )
    assert outcomes[0].error == "crashed with exit status 3"
    assert outcomes[1].error.startswith("ValueError: ")
    assert (outcomes[2].value, outcomes[2].error) == ("hi", None)

    hang, late = run_jobs(
        [Job("hang", "time:sleep", (999,)), jobs[2]], seconds=1, seconds_per_job=9
    )
    assert hang.error == "no answer in 1 s, when the 1 seconds were used up"
    assert late.error == "not run: the 1 seconds were used up"
