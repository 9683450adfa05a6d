"""Memory that grows from try to try, and tasks whose `wrap` runs them on another machine."""

# It stands in for srun, and notes what it was asked for.
SRUN = '#!/bin/sh\necho "$SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURM_GRES" >> ../asked\nexec "$@"\n'


def test_each_try_has_its_own_memory_and_the_last_holds_for_further_ones(project):
    project.write("srun", SRUN, executable=True)
    project.declare("""
        def needing(megabytes, name):
            return sh(f"test $(printenv SLURM_MEM_PER_NODE) -ge {megabytes}; touch {{dst}}", dst=out(name))

        needing(2048, "fits").options(wrap="./srun", memory=["1G", "2G", "4G"])
        needing(9999, "fails").options(wrap="./srun", memory=["1G", "2G"], retries=2)
    """)
    assert "try 2 of 3" in project.build("fits").stderr and project.read("../asked").split() == ["1024", "2048"]
    project.write("../asked", "")
    project.build("fails", status=1)
    assert project.read("../asked").split() == ["1024", "2048", "2048"]


def test_memory_for_a_later_try_is_checked_before_anything_runs(project):
    project.declare('sh("touch {dst}", dst=out("done")).options(memory=["1M", "900T"])')
    assert "reserves 921600.0G of memory" in project.error("run") and not (project / "done").exists()
    project.declare('sh("touch {dst}", dst=out("done")).options(memory=[])')
    assert "a list with one for each try" in project.error("run")


def test_submitted_tasks_are_not_held_to_this_machines_size(project):
    project.write("srun", SRUN, executable=True)
    (project.root.parent / "started").mkdir()
    project.declare("""
        for name in "abc":  # Each waits until all have started.
            sh("touch ../started/{name}; until test $(ls ../started | wc -l) = 3; do sleep 0.02; done; echo {cpus} > {dst}",
               name=name, dst=out(name)).options(wrap="./srun", cpus=999, memory="900T", gpus=8, timeout=60)
    """)  # noqa: E501
    project.build()
    assert project.read("a") == "999\n" and set(project.read("../asked").splitlines()) == {"999 943718400 gpu:8"}
