"""In the guest: empties the P_Key table of a simulated adapter, which OpenSM never would.

usage: clear_pkeys.py DEVICE
"""

import ctypes
import sys

DIRECTED_SUBNET_MANAGEMENT = 0x81
PKEY_TABLE = 0x16


def main(device: str) -> None:
    mad = ctypes.CDLL("libibmad.so.5")
    mad.mad_rpc_open_port.restype = mad.smp_set_via.restype = ctypes.c_void_p
    classes = ctypes.byref(ctypes.c_int(DIRECTED_SUBNET_MANAGEMENT))
    port = ctypes.c_void_p(mad.mad_rpc_open_port(device.encode(), 1, classes, 1))
    assert port
    # An ib_portid_t of zeros is a route of no hops.
    table, itself = ctypes.create_string_buffer(64), ctypes.create_string_buffer(256)
    assert mad.smp_set_via(table, itself, PKEY_TABLE, 0, 0, port)


if __name__ == "__main__":
    main(*sys.argv[1:])
