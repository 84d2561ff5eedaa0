"""`ports=` chooses the ports that get an interface."""

import pytest


@pytest.mark.parametrize(
    ("ports", "chosen"),
    [
        ("hwsim2", [2]),
        (" HWSIM0 : 1 , Hwsim3/1,", [0, 3]),
        ("hwsim,hwsim0:2,hwsim1,hwsim22,absent", [1]),
    ],
    ids=["device", "loosely_written", "near_misses"],
)
def test_only_listed_ports_are_used(timed_infiniband, ports, chosen):
    timed_infiniband.guest.run(f"""modprobe ipoib_rs 'ports="{ports}"'""")
    assert [hca.index for hca in timed_infiniband.hcas if hca.interfaces()] == chosen
    log = "\n".join(timed_infiniband.guest.log())
    for hca in timed_infiniband.hcas:
        explained = f"no interface for {hca.name} port 1: it is not in ports=" in log
        assert explained == (hca.index not in chosen)


def test_malformed_item_is_named(timed_infiniband):
    guest = timed_infiniband.guest
    for item in "hwsim1:0", "hwsim1:one", "hwsim1:", ":1", "hwsim1 hwsim2":
        refusal = guest.attempt(f"""modprobe ipoib_rs 'ports="hwsim0,{item}"'""")
        assert "Invalid argument" in refusal.stderr
        assert f"ports: '{item}' is not DEVICE or DEVICE:PORT" in "\n".join(guest.log())
    assert timed_infiniband.hcas[0].interfaces() == []
