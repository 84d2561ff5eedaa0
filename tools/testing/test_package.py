"""The package's source, as DKMS builds it. `make test-package` installs the package itself."""

import os
import subprocess
from pathlib import Path

import pytest

from vm import CHECKOUT

from .harness.site import build_package

SKIPPED = 77


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("package")
    subprocess.run(["dpkg-deb", "--extract", build_package(root), root], check=True)
    (source,) = root.glob("usr/src/*")
    return source


@pytest.fixture(scope="module")
def stock():
    kernel = subprocess.check_output([CHECKOUT / "scripts/env/kernel", "stock"], text=True)
    return Path(kernel.strip(), "build")


def dkms_build(source, kdir, **environment):
    command = ["./dkms-build", kdir, "2"]
    env = os.environ | environment
    return subprocess.run(command, cwd=source, env=env, capture_output=True, text=True)


@pytest.mark.long
def test_packaged_source_builds_what_dkms_expects(source, stock):
    done = dkms_build(source, stock)
    assert done.returncode == 0, done.stderr
    listing = '. ./dkms.conf; echo "${BUILT_MODULE_NAME[@]}"'
    expected = subprocess.check_output(["bash", "-c", listing], cwd=source, text=True).split()
    assert sorted(expected) == sorted(module.stem for module in source.glob("*.ko"))


@pytest.mark.long
def test_package_skips_a_kernel_whose_source_is_of_another_version(source, stock, tmp_path):
    """Debian's headers, and dpkg's database, are made up."""
    (tmp_path / "include").symlink_to(stock / "include")
    (tmp_path / ".kernelvariables").touch()
    release = (stock / "include/config/kernel.release").read_text().strip()
    (tmp_path / "status").write_text(
        "".join(
            f"Package: {name}\nVersion: {version}\nStatus: install ok installed\n\n"
            for name, version in {f"linux-headers-{release}": 1, "linux-source-7.3": 2}.items()
        )
    )
    done = dkms_build(source, tmp_path, DPKG_ADMINDIR=str(tmp_path))
    assert done.returncode == SKIPPED
    assert "apt install linux-source-7.3=1 " in done.stderr
    assert "installed: 2" in done.stderr


@pytest.mark.long
def test_lndctl_is_packaged_with_its_manual(tmp_path):
    package = build_package(tmp_path, "lndctl")
    subprocess.run(["dpkg-deb", "--extract", package, tmp_path], check=True)
    assert "--user" in subprocess.check_output([tmp_path / "usr/bin/lndctl", "-h"], text=True)
    assert "librdmacm1" in subprocess.check_output(["dpkg-deb", "-f", package], text=True)
    manual = ["man", "--warnings", "--local-file", tmp_path / "usr/share/man/man8/lndctl.8.gz"]
    shown = subprocess.run(manual, capture_output=True, text=True, check=True)
    assert ("EXIT STATUS" in shown.stdout, shown.stderr) == (True, "")
