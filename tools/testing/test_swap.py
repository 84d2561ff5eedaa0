"""The swap, under systemd and udev and across reboots.

The files come from the package, and the modules from the checkout rather than from DKMS.
"""

import pytest

from vm import Disk, Machine, build_image

from .harness.site import ADAPTERS, SEND_QUEUE_SIZE, Site, build_package


@pytest.mark.long
def test_swap_across_reboots(tmp_path):
    package = build_package(tmp_path)
    machine = Machine(cpus=1, disk=Disk(tmp_path / "disk"), shares=[tmp_path])
    with build_image("stock") as image, Site(image, machine) as site:
        site.guest.run(f"dpkg-deb --fsys-tarfile {package} | tar -xC / ./usr/lib ./usr/sbin")
        site.plug_in()
        assert site.driver() == "ib_ipoib"
        assert site.guest.run("modprobe --resolve-alias rtnl-link-ipoib") == "ib_ipoib"
        interfaces = site.interfaces()
        assert len(interfaces) == ADAPTERS
        site.guest.run("ipoib-rs swap")
        assert site.driver() == "ib_ipoib"

        def expect(driver, send_queue_size=SEND_QUEUE_SIZE):
            assert site.driver() == driver
            assert site.interfaces() == interfaces
            assert site.parameter(driver, "send_queue_size") == send_queue_size
            site.guest.run("[[ -d /sys/class/infiniband/rxe0 && ! -e /run/interpreted ]]")

        def reload(asking="modprobe ib_ipoib", after=""):
            site.guest.run(f"""
                modprobe -r ib_ipoib
                [[ ! -d /sys/module/ib_ipoib && ! -d /sys/module/ipoib_rs ]]
                {after}
                {asking}
            """)

        site.reboot("ib_ipoib.recv_queue_size=128")
        expect("ipoib_rs")
        assert site.parameter("ipoib_rs", "recv_queue_size") == "128"
        assert "loaded: ipoib_rs" in site.guest.run("ipoib-rs status")
        reload("modprobe ib_ipoib send_queue_size=256")
        expect("ipoib_rs", "256")
        # The kernel asks, for the kind of link, which fails for lack of a parent.
        reload("ip link add type ipoib || :")
        expect("ipoib_rs")
        reload(after="mkdir /run/modprobe.d; echo blacklist ipoib_rs >/run/modprobe.d/off.conf")
        expect("ib_ipoib")
        site.guest.run("rm /run/modprobe.d/off.conf; ipoib-rs swap --now")
        expect("ipoib_rs")
        site.guest.run("ipoib-rs undo --now")
        expect("ib_ipoib")
        site.guest.run("ipoib-rs swap")

        site.reboot("module_blacklist=ipoib_rs")
        expect("ib_ipoib")
        assert any("loading ib_ipoib in its place" in line for line in site.guest.log())
        assert "ipoib_rs did not load" in site.guest.attempt("ipoib-rs swap --now").stderr
        missing = "mount -t tmpfs none /lib/modules/$(uname -r)/updates"
        reload("modprobe ib_ipoib send_queue_size=256", after=missing)
        expect("ib_ipoib", "256")
        # As in an initramfs that has the rules alone.
        reload(after="rm /usr/lib/ipoib-rs/load")
        expect("ib_ipoib")
