"""Installing on Debian 13, with no checkout and no network. `make test-package` runs these.

The guest's root has the objects of both builds already: see scripts/env/site-compile.
"""

import os
import shutil
from pathlib import Path

import pytest

from vm import CHECKOUT, Disk, Machine, build_image

from .harness.site import SEND_QUEUE_SIZE, Site

INSTALLING = 1800


@pytest.fixture
def share(tmp_path):
    (tmp_path / "share").mkdir()
    return tmp_path / "share"


@pytest.fixture
def site(tmp_path, share):
    disk = Disk(tmp_path / "disk", base=Path(os.environ["SITE_ROOT"]))
    machine = Machine(cpus=1, memory_mib=4096, disk=disk, shares=[share])
    with build_image("stock") as image, Site(image, machine) as site:
        assert site.guest.run(f"[[ ! -e {CHECKOUT}/Kbuild ]]; ls /sys/class/net") == "lo"
        yield site


def apt(site, arguments, timeout=INSTALLING):
    return site.guest.run(f"DEBIAN_FRONTEND=noninteractive apt-get -y {arguments} 2>&1", timeout)


def dkms_status(site):
    return site.guest.run("dkms status", INSTALLING)


def driver_of_initramfs(site):
    """Asks for ib_ipoib from inside it."""
    site.guest.run(
        """
        modprobe -r ib_ipoib
        cd $(mktemp -d)
        unmkinitramfs /boot/initrd.img-$(uname -r) .
        [[ ! -d main ]] || cd main
        mkdir -p dev proc sys
        unshare -m sh -ec '
            for it in dev proc sys; do mount --bind /$it $it; done
            chroot . modprobe ib_ipoib'
        """,
        INSTALLING,
    )
    return site.driver()


def test_package(site, share):
    (built,) = CHECKOUT.glob("build/ipoib-rs-dkms_*.deb")
    package = shutil.copy(built, share)
    output = apt(site, f"install {package}", INSTALLING)
    assert dkms_status(site).endswith(": installed"), site.guest.run(
        "tail -n 40 /var/lib/dkms/ipoib-rs/*/build/make.log"
    )
    assert "swapped: no" in output
    site.plug_in()
    site.reboot()
    assert site.driver() == "ib_ipoib"
    interfaces = site.interfaces()

    site.guest.run("""
        echo ib_ipoib >>/etc/initramfs-tools/modules
        echo MODULES=list >/etc/initramfs-tools/conf.d/small
    """)
    site.guest.run("update-initramfs -u; ipoib-rs swap", INSTALLING)
    site.reboot()
    assert site.driver() == "ipoib_rs"
    assert site.interfaces() == interfaces
    assert site.parameter("ipoib_rs", "send_queue_size") == SEND_QUEUE_SIZE
    assert site.guest.run("modinfo -F signer ipoib_rs") == "DKMS module signing key"
    site.ping()
    assert driver_of_initramfs(site) == "ipoib_rs"

    # The kernel is installed anew, and our source does not compile for it. The adapters stay.
    site.guest.run(
        """
        cp $(modinfo -n ib_hwsim) /lib/modules/$(uname -r)/
        mv /var/lib/dkms/ipoib-rs/[0-9]*/$(uname -r) /var/lib/built
        rm /var/lib/dkms/ipoib-rs/kernel-* /lib/modules/$(uname -r)/updates/dkms/*
        depmod
        echo '#error staged' >>/usr/src/ipoib-rs-*/rust/sys/bindings.h
        """,
        INSTALLING,
    )
    output = site.guest.run("dpkg-reconfigure linux-{image,headers}-$(uname -r) 2>&1", INSTALLING)
    assert "was skipped for module(s) ipoib-rs" in output
    assert "staged" in site.guest.run("cat /var/lib/dkms/ipoib-rs/*/build/make.log")
    site.reboot()
    assert site.driver() == "ib_ipoib"
    assert site.interfaces() == interfaces

    # A new source package has DKMS try again. It finds the first build, which saves a second.
    site.guest.run(
        """
        mv /var/lib/built $(echo /var/lib/dkms/ipoib-rs/[0-9]*)/$(uname -r)
        dpkg-trigger --by-package=linux-source-7.3 /usr/src/linux-source-7.3.tar.xz
        dpkg --triggers-only --pending
        ipoib-rs swap --now
        """,
        INSTALLING,
    )
    assert site.driver() == "ipoib_rs"

    site.guest.run("cp $(modinfo -n ib_hwsim) /var/lib")
    apt(site, "remove ipoib-rs-dkms")
    assert site.guest.run("find /etc/modprobe.d /var/cache /lib/modules/ -name '*ipoib?rs*'") == ""
    site.guest.run("cp /var/lib/ib_hwsim.ko* /lib/modules/$(uname -r)/; depmod", INSTALLING)
    site.reboot()
    assert site.driver() == "ib_ipoib"
    assert site.interfaces() == interfaces
    assert driver_of_initramfs(site) == "ib_ipoib"


def test_git_clone(site):
    """Of what is committed."""
    site.guest.run(
        """
        cd /opt/ipoib-rs
        make
        make modules_install swap_install
        mount -t tmpfs none /opt
        """,
        INSTALLING,
    )
    site.plug_in()
    assert site.driver() == "ib_ipoib"
    site.guest.run("ipoib-rs swap --now", INSTALLING)
    assert site.driver() == "ipoib_rs"
    site.ping()
