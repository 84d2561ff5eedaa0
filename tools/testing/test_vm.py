"""What scripts/vm promises. A boot is slow, so each one shows several things."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from vm import CHECKOUT, Guest, Machine, build_image
from vm.console import first_fault
from vm.errors import KernelStartError

WARN = "echo 'WARNING: staged by a test' >/dev/kmsg"


def vm(*arguments, feed=b"", cwd=CHECKOUT, warnings="ignore:booting again"):
    """Any boot may need its second try, whose warning is not part of what a test compares."""
    command = ["env", f"PYTHONWARNINGS={warnings}", CHECKOUT / "scripts/vm", *arguments]
    return subprocess.run(command, input=feed, cwd=cwd, capture_output=True)


def test_command_runs_as_if_it_were_local(tmp_path):
    script = """
        cat
        printf '<%s>' "$PWD" "$@" >/dev/stderr
        echo shared >file
        touch /etc/file 2>/dev/null && exit 1
        for it in /tmp /run /root /var/log /var/cache; do mktemp -p $it >/dev/null || exit 3; done
        grep -q ipoib_rs /proc/modules && exit 2
        sleep 1000 &
        exit 42
    """
    data = random.Random(1).randbytes(300_000)
    words = ["two words", "größe", "", "$HOME'\"*", "--share"]
    done = vm("--share", tmp_path, "bash", "-c", script, "-", *words, feed=data, cwd=tmp_path)
    assert done.stderr.decode() == "".join(f"<{word}>" for word in (tmp_path, *words))
    assert done.stdout == data
    assert done.returncode == 42
    assert (tmp_path / "file").read_text() == "shared\n"


def test_shell_is_the_default_and_a_warning_fails_it():
    done = vm("--icount", feed=f"nproc\n{WARN}\n".encode())
    assert (done.returncode, done.stdout) == (125, b"1\n")
    assert b"WARNING: staged by a test" in done.stderr


@pytest.mark.timed
def test_timed_guest_idles_through_a_sleep_but_not_while_the_host_reads_files(guest):
    script = """
        idle() { read -r _ seconds </proc/uptime; echo $seconds; }
        idle; for _ in {1..100}; do ethtool --version; done >/dev/null; idle; sleep 10; idle
    """
    began, started_programs, slept = map(float, guest.run(script).split())
    assert started_programs - began < 0.02
    assert slept - started_programs > 9


def test_timeout_ends_a_hang():
    done = vm("--timeout", "1", "sleep", "1000")
    assert done.returncode == 124
    assert b"timed out" in done.stderr
    assert b"Show Blocked State" in done.stderr


def test_two_guests_talk_and_one_crashes(tmp_path):
    def linked(number, script, *options):
        join = f"ip address add 192.0.2.{number}/24 dev eth0; ip link set eth0 up"
        return vm("--link", tmp_path / "wire", *options, "bash", "-ec", f"{join}; {script}")

    listen = f"touch /etc/file; nproc; {WARN}; socat -u TCP-LISTEN:5000 -"
    options = "--writable-root", "--cpus", "3", "--expect-warning", "staged"
    talk = "echo hello | socat -t 60 - TCP:192.0.2.1:5000,retry=200; echo c >/proc/sysrq-trigger"
    with ThreadPoolExecutor() as pool:
        background = pool.submit(linked, 1, listen, *options)
        talker, listener = linked(2, talk), background.result()
    assert talker.returncode == 125, talker
    assert b"Kernel panic - not syncing: sysrq" in talker.stderr
    assert (listener.returncode, listener.stdout, listener.stderr) == (0, b"3\nhello\n", b"")


def test_crash_at_boot_is_reported_after_a_second_try():
    done = vm("--append", "rdinit=/nowhere", "true", warnings="")
    assert done.returncode == 125
    assert done.stderr.count(b"booting again") == 1
    assert b"scripts/vm: the kernel did not start" in done.stderr


def test_kernel_that_does_not_start_gets_one_more_try():
    class FailsOnce:
        arguments = iter([["rdinit=/nowhere"], []])

        def __iter__(self):
            return iter(next(self.arguments))

    with build_image("stock") as image:
        flaky = Guest(image, Machine(kernel_arguments=FailsOnce()))
        with pytest.warns(match="booting again"), flaky as guest:
            assert guest.run("echo up") == "up"
        broken = Guest(image, Machine(kernel_arguments=["rdinit=/nowhere"]))
        with pytest.warns(match="again"), pytest.raises(KernelStartError, match="panic"), broken:
            pass


@pytest.mark.parametrize(
    "option", ["--kernel=other", "--cpus=0", "--share=/nowhere", "--expect-warning=(", "--other"]
)
def test_bad_option_is_named(option):
    done = vm(option, "true")
    assert done.returncode == 2
    assert option.split("=")[0] in done.stderr.decode().splitlines()[-1]


@pytest.mark.parametrize(
    "heading",
    [
        "WARNING: possible circular locking dependency detected",
        "BUG: KASAN: slab-use-after-free in f+0x1/0x2",
        "kernel BUG at rust/helpers/bug.c:7!",
        "CFI failure at f+0x1/0x2",
        "INFO: task ip:1 blocked for more than 120 seconds.",
        "unregister_netdevice: waiting for ib0 to become free. Usage count = 2",
        "page_pool_release_retry() stalled pool shutdown: id 4, 1 inflight 120 sec",
    ],
    ids=["lockdep", "kasan", "bug", "cfi", "hung_task", "reference", "page_pool"],
)
def test_expected_warning_hides_no_other(heading):
    log = ["WARNING: expected", "Call Trace:", "before", heading, "after"]
    assert first_fault(log, ["expected"]) == f"before\n{heading}\nafter"
