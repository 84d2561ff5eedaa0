// SPDX-License-Identifier: GPL-2.0

//! The module's parameters.

use core::ops::RangeInclusive;
use kernel::{prelude::*, time::Delta};
use provider::Addressing;

mod parameters {
    support::parameters! {
        hcas = 2, "Number of adapters, 1 to 64 (default 2)";
        send_sges = 30, "SGEs in a send request, 1 to 64 (default 30)";
        recv_sges = 30, "SGEs in a receive request, 1 to 64 (default 30)";
        inline_size = 0, "Bytes of inline data in a send request, 0 to 1024 (default 0)";
        delay_us = 5, "Microseconds from a post until the fabric moves, 0 to 100000 (default 5)";
        mtu = 4096, "Largest MTU of the ports: 256, 512, 1024, 2048 or 4096 (default 4096)";
        dma = 0, "1 to use the DMA API, 0 for virtual addresses (default 0)";
        srq = 1, "1 to offer shared receive queues (default 1)";
        checksum = 0, "1 to offer IP checksum offload for datagrams (default 0)";
    }
}

/// The largest MTU that InfiniBand has.
pub(crate) const MAX_MTU: usize = 4096;

/// The parameters, checked.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) hcas: u8,
    pub(crate) send_sges: u32,
    pub(crate) receive_sges: u32,
    pub(crate) inline_size: u32,
    pub(crate) delay: Delta,
    /// Encoded as in PortInfo; see [`mtu_bytes`].
    pub(crate) mtu: u8,
    pub(crate) addressing: Addressing,
    pub(crate) srq: bool,
    pub(crate) checksum: bool,
}

/// Decodes an MTU.
pub(crate) fn mtu_bytes(code: u8) -> usize {
    128 << code.clamp(1, 5)
}

fn within(name: &str, value: i32, range: RangeInclusive<u32>) -> Result<u32> {
    let valid = u32::try_from(value).ok().filter(|it| range.contains(it));
    valid.ok_or_else(|| {
        let (min, max) = range.into_inner();
        pr_err!("{} must be from {} to {}, not {}\n", name, min, max, value);
        EINVAL
    })
}

impl Settings {
    pub(crate) fn from_parameters() -> Result<Self> {
        macro_rules! read {
            ($name:ident, $range:expr) => {
                within(stringify!($name), parameters::$name.get(), $range)?
            };
        }
        let bytes = parameters::mtu.get();
        let Some(mtu) = (1..=5).find(|&code| mtu_bytes(code) as i32 == bytes) else {
            pr_err!("mtu must be 256, 512, 1024, 2048 or 4096, not {}\n", bytes);
            return Err(EINVAL);
        };
        Ok(Self {
            hcas: read!(hcas, 1..=64) as u8,
            send_sges: read!(send_sges, 1..=64),
            receive_sges: read!(recv_sges, 1..=64),
            inline_size: read!(inline_size, 0..=1024),
            delay: Delta::from_micros(read!(delay_us, 0..=100_000).into()),
            mtu,
            addressing: match read!(dma, 0..=1) {
                0 => Addressing::Virtual,
                _ => Addressing::Dma,
            },
            srq: read!(srq, 0..=1) == 1,
            checksum: read!(checksum, 0..=1) == 1,
        })
    }
}
