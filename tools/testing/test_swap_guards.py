"""When `ipoib-rs swap` refuses. It runs here, on a made-up /sys, and loads nothing."""

import subprocess

import pytest

from vm import CHECKOUT


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "modprobe.d").mkdir()
    return tmp_path / "modprobe.d"


@pytest.fixture
def ipoib_rs(tmp_path, rules):
    (tmp_path / "sys").mkdir()

    def run(*words):
        script = 'mount --bind sys /sys; mount --bind modprobe.d /etc/modprobe.d; exec "$@"'
        command = ["unshare", "-rm", "sh", "-ec", script, "-", CHECKOUT / "scripts/swap/ipoib-rs"]
        return subprocess.run([*command, *words], cwd=tmp_path, capture_output=True, text=True)

    return run


def add_adapter(tmp_path, driver, link_layers, files):
    adapter = tmp_path / "sys/class/infiniband/hca0"
    for port, link_layer in enumerate(link_layers, 1):
        (adapter / f"ports/{port}").mkdir(parents=True)
        (adapter / f"ports/{port}/link_layer").write_text(f"{link_layer}\n")
    (adapter / "device").mkdir()
    (adapter / "device/driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
    for name, text in files.items():
        (adapter / "device" / name).write_text(f"{text}\n")


def is_swapped(rules):
    return (rules / "00-ipoib-rs.conf").is_symlink()


@pytest.mark.parametrize(
    ("driver", "link_layers", "files", "reason"),
    [
        ("mlx5_core", ["InfiniBand"], {}, "mlx5's own data path"),
        ("hfi1", ["InfiniBand"], {}, "hfi1's own data path"),
        ("mlx4_core", ["Ethernet", "InfiniBand"], {"sriov_numvfs": 10}, "SR-IOV"),
        ("mlx4_core", ["InfiniBand"], {"physfn": ""}, "SR-IOV"),
    ],
    ids=["mlx5", "hfi1", "physical_function", "virtual_function"],
)
def test_swap_is_refused_unless_forced(
    ipoib_rs, rules, tmp_path, driver, link_layers, files, reason
):
    add_adapter(tmp_path, driver, link_layers, files)
    done = ipoib_rs("swap")
    assert (done.returncode, is_swapped(rules)) == (1, False)
    assert all(part in done.stderr for part in ("hca0", reason, "--force"))
    assert (ipoib_rs("swap", "--force").returncode, is_swapped(rules)) == (0, True)


@pytest.mark.parametrize(
    ("driver", "link_layers", "files"),
    [
        ("mlx4_core", ["InfiniBand"], {"sriov_numvfs": 0}),
        ("mlx5_core", ["Ethernet"], {"sriov_numvfs": 4}),
    ],
    ids=["plain_verbs", "roce"],
)
def test_swap_and_undo_can_be_repeated(ipoib_rs, rules, tmp_path, driver, link_layers, files):
    add_adapter(tmp_path, driver, link_layers, files)
    for action in "undo", "swap", "Swap", "undo":
        assert (ipoib_rs(action).returncode, is_swapped(rules)) == (0, action != "undo")


@pytest.mark.parametrize("rule", ["install ib-ipoib /bin/false", "softdep ib_ipoib pre: mlx4_ib"])
def test_swap_overrides_no_rule_of_the_site(ipoib_rs, rules, rule):
    (rules / "site.conf").write_text(f"{rule}\n")
    done = ipoib_rs("swap", "--force")
    assert (done.returncode, is_swapped(rules)) == (1, False)
    assert rule.replace("-", "_") in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "say swap"), (["swap", "--nwo"], "'--nwo'"), (["swap", "undo"], "not both")],
    ids=["none", "unknown", "two"],
)
def test_swap_names_a_bad_argument(ipoib_rs, rules, words, message):
    done = ipoib_rs(*words)
    assert (done.returncode, is_swapped(rules)) == (1, False)
    assert message in done.stderr
