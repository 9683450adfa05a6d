"""A task with its own mounts or root is traced by the files of this machine that it really touches."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ensue.fingerprint.states import MISSING


@pytest.fixture(autouse=True)
def user_namespaces():
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("no user namespaces")


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"no {program}")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A root with a shell and a few tools, and a link `/link` to `/mnt`, where the tests mount their data."""
    root = tmp_path_factory.mktemp("image") / "root"
    for name in "bin etc tmp proc sys dev mnt".split():
        (root / name).mkdir(parents=True)
    for name in ("sh", "cat", "ls", "mv", "sleep"):
        libraries = re.findall(r"/\S+", subprocess.run(["ldd", f"/bin/{name}"], capture_output=True, text=True).stdout)
        for path in [f"/bin/{name}", *libraries]:
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path[1:])
    (root / "link").symlink_to("/mnt")
    return root


@pytest.fixture(params=["chroot", "bubblewrap", "apptainer-folder", "apptainer-file"])
def container(request, image):
    """The start of a command that runs in the image, with the project's `data` at /mnt."""
    if request.param == "chroot":
        return f"""unshare -Urm sh -c 'mount --bind data {image}/mnt && exec /usr/sbin/chroot {image} "$@"' -"""
    if request.param == "bubblewrap":
        needs("bwrap")
        return f"bwrap --unshare-all --ro-bind {image} / --tmpfs /tmp --proc /proc --dev /dev --bind data /mnt"
    needs("apptainer")
    if request.param == "apptainer-file":
        if not os.access("/dev/fuse", os.W_OK):
            pytest.skip("no FUSE")
        folder, image = image, image.with_suffix(".sif")
        if not image.exists():
            subprocess.run(["apptainer", "build", image, folder], check=True, capture_output=True)
    return f"APPTAINER_CONFIGDIR=$TMPDIR apptainer -s exec --userns --no-home --pwd / -B data:/mnt {image}"


def test_a_container_reads_and_writes_the_projects_files(bench, container, image):
    for name in ("a", "b", "old", "sub/c"):
        bench.write(f"data/{name}", name)
    (bench.root / "data/absolute").symlink_to("/mnt/b")
    bench.write("data/tool", "#!/bin/sh\n").chmod(0o755)
    script = "cat /link/a /mnt/absolute; cd /mnt; ls sub; [ -e none ]; echo > new; mv old moved; ./tool"
    report = bench.run(f"{container} /bin/sh -c 'PATH=/bin; {script}'")
    seen = report.trace.phases["task"]
    assert not report.trace.troubles
    assert {"rdata/a", "sdata/absolute", "rdata/b", "ddata/sub", "sdata/none", "rdata/tool"} <= seen.keys()
    assert {path for path in report.trace.written if path[0] != "/"} == {"data/new", "data/old", "data/moved"}
    assert report.trace.written["data/new"] == MISSING and report.trace.moved["data/moved"] == "data/old"
    assert f"r{image}/bin/cat" in seen or f"r{image}.sif" in seen
    assert "r/mnt/a" not in seen and "tool" in report.trace.programs


def test_a_writer_that_is_left_in_a_container_is_waited_for(bench):
    bench.write("data/a")
    inside = bench.outside
    bench.run(f"unshare -Urm sh -c 'mount --bind data {inside}; (sleep 0.6; echo late) > {inside}/b &'")
    assert (bench.root / "data/b").read_text() == "late\n"


def test_the_link_that_a_mount_starts_from_counts(bench):
    bench.write("v1/a")
    (bench.root / "data").symlink_to("v1")
    report = bench.run(f"unshare -Urm sh -c 'mount -c --bind data {bench.outside}; cat {bench.outside}/a'")
    assert {"sdata", "rv1/a"} <= report.trace.phases["task"].keys()


def test_a_file_system_of_the_tasks_own_hides_the_projects(bench):
    bench.write("data/a")
    report = bench.run("unshare -Urm sh -c 'mount -t tmpfs none data; echo > data/a; cat data/a'")
    assert (
        not report.trace.written.keys() & {"data/a"}
        and "rdata/a" not in report.trace.phases["task"]
        and not report.trace.troubles
    )


def test_each_lower_layer_of_an_overlay_counts(bench):
    bench.write("top/b")
    bench.write("bottom/a")
    mount = f"mount -t overlay none -o lowerdir=top:bottom {bench.outside}"
    report = bench.run(f"unshare -Urm sh -c '{mount}; cat {bench.outside}/a'")
    assert {"rtop/a", "rbottom/a"} <= report.trace.phases["task"].keys() and not report.trace.troubles


def test_an_overlay_that_writes_to_the_host_makes_the_trace_partial(bench):
    for name in ("lower", "upper", "work"):
        (bench.root / name).mkdir()
    mount = f"mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work {bench.outside}"
    report = bench.attempt(f"unshare -Urm sh -c '{mount} && echo > {bench.outside}/a'")
    if report.status:
        pytest.skip("this file system cannot be an upper layer")
    assert report.trace.troubles == ["sealed"]


@pytest.mark.parametrize(
    "way_in", ["cat /proc/{pid}/root{path}", "nsenter -t {pid} -U -m --preserve-credentials cat {path}"]
)
def test_another_programs_own_files_make_the_trace_partial(bench, way_in):
    script = f"mount -t tmpfs none {bench.outside}; echo x > {bench.outside}/a; echo ready; read line"
    with subprocess.Popen(
        ["unshare", "-Urm", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        report = bench.run(way_in.format(pid=other.pid, path=bench.outside / "a"))
    assert report.stdout == b"x\n" and report.trace.troubles == ["sealed"]


def test_a_function_in_a_container_follows_its_files_and_modules(project):
    needs("bwrap")
    project.write("data/a", "one")
    project.write("helper.py", "END = '.'")
    project.declare("""
        @task(wrap="bwrap --dev-bind / / --bind data /mnt")
        def read():
            import helper
            return open("/mnt/a").read() + helper.END

        read()
    """)
    assert project.value("read") == "one."
    project.write("unrelated.py", "")
    assert project.build("read").rested
    project.write("data/a", "two")
    assert project.value("read") == "two."
    project.write("helper.py", "END = '!'")
    assert project.value("read") == "two!"


def test_a_second_checkout_with_other_data_gets_its_own_result(project, container):
    project.write("data/a", "one")
    project.declare(f"sh({container + ' /bin/cat /link/a > {o}'!r}, o=out('build/o'))")
    project.build()
    assert project.build().rested
    other = project.clone("other")
    Path(other / "data/a").write_text("two")
    other.build()
    assert other.read("build/o") == "two"
