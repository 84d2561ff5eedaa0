// SPDX-License-Identifier: GPL-2.0

//! The layout of management datagrams, and what all agents do with them.

use provider::Mad;

/// A big-endian field: its offset and its width, in bits, as the specification gives them.
#[derive(Clone, Copy)]
pub(crate) struct Field(pub(crate) usize, pub(crate) u32);

impl Field {
    /// Entry `index` of a table whose entries are `width` bits wide.
    pub(crate) const fn entry(index: usize, width: u32) -> Self {
        Self(index * width as usize, width)
    }

    pub(crate) const fn max(self) -> u64 {
        u64::MAX >> (u64::BITS - self.1)
    }

    /// The bytes that it touches, and how many bits of the last come after it.
    #[inline(always)]
    fn extent(self) -> (core::ops::Range<usize>, usize) {
        let end = self.0 + self.1 as usize;
        (self.0 / 8..end.div_ceil(8), end.next_multiple_of(8) - end)
    }

    /// Reads the field, as zero if `data` is too short.
    #[inline(always)]
    pub(crate) fn get(self, data: &[u8]) -> u64 {
        let (bytes, shift) = self.extent();
        let bytes = data.get(bytes).unwrap_or_default().iter();
        (bytes.fold(0, |value, &byte| (value << 8) | u64::from(byte)) >> shift) & self.max()
    }

    /// Writes as much of `value` as fits, unless `data` is too short.
    pub(crate) fn set(self, data: &mut [u8], value: impl Into<u64>) {
        let (bytes, shift) = self.extent();
        let (mut value, mut mask) = (value.into() << shift, self.max() << shift);
        for byte in data.get_mut(bytes).unwrap_or_default().iter_mut().rev() {
            *byte = (*byte & !mask as u8) | (value & mask) as u8;
            (value, mask) = (value >> 8, mask >> 8);
        }
    }
}

pub(crate) const BASE_VERSION: Field = Field(0, 8);
pub(crate) const CLASS: Field = Field(8, 8);
pub(crate) const CLASS_VERSION: Field = Field(16, 8);
pub(crate) const METHOD: Field = Field(24, 8);
/// Of a directed route.
pub(crate) const RETURNING: Field = Field(32, 1);
const STATUS: Field = Field(33, 15);
pub(crate) const TRANSACTION: Field = Field(64, 64);
pub(crate) const ATTRIBUTE: Field = Field(128, 16);
const MODIFIER: Field = Field(160, 32);
/// Where the attribute starts, in the classes that the fabric answers.
pub(crate) const DATA: usize = 64;

pub(crate) mod class {
    pub(crate) const SUBNET: u64 = 0x01;
    pub(crate) const PERFORMANCE: u64 = 0x04;
    pub(crate) const SUBNET_DIRECTED: u64 = 0x81;
}

pub(crate) mod method {
    pub(crate) const GET: u64 = 0x01;
    pub(crate) const SET: u64 = 0x02;
    pub(crate) const TRAP: u64 = 0x05;
    pub(crate) const RESPONSE: u64 = 0x81;
}

/// Why an agent refuses a request, as the status field encodes it.
#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    BadVersion = 1 << 2,
    Unsupported = 3 << 2,
    BadValue = 7 << 2,
}

/// A Get or a Set.
pub(crate) struct Request<'a> {
    pub(crate) attribute: u16,
    pub(crate) modifier: u32,
    /// The attribute as it came, if this is a Set.
    pub(crate) new: Option<&'a [u8]>,
    /// The attribute to send back. It starts as it came.
    pub(crate) reply: &'a mut [u8],
}

/// If `mad` is a Get or a Set, has `agent` answer it, makes it the response and returns true.
pub(crate) fn respond(
    mad: &mut Mad,
    agent: impl FnOnce(Request<'_>) -> Result<(), Refusal>,
) -> bool {
    /// No attribute that the fabric knows is longer.
    const SIZE: usize = 72;

    let is_set = match METHOD.get(mad) {
        method::GET => false,
        method::SET => true,
        _ => return false,
    };
    let class = CLASS.get(mad);
    // In a subnet management packet the routes come after 64 bytes of data.
    let data = DATA..DATA
        + if class == class::PERFORMANCE {
            SIZE
        } else {
            64
        };
    let original = *mad;
    let result = match (BASE_VERSION.get(mad), CLASS_VERSION.get(mad)) {
        (1, 1) => agent(Request {
            attribute: ATTRIBUTE.get(mad) as u16,
            modifier: MODIFIER.get(mad) as u32,
            new: original.get(data.clone()).filter(|_| is_set),
            reply: mad.get_mut(data).unwrap_or_default(),
        }),
        _ => Err(Refusal::BadVersion),
    };
    METHOD.set(mad, method::RESPONSE);
    RETURNING.set(mad, class == class::SUBNET_DIRECTED);
    STATUS.set(mad, result.map_or_else(|refusal| refusal as u16, |()| 0));
    true
}

/// Makes `reply` hold as much of `value` as fits, and then zeros.
pub(crate) fn fill(reply: &mut [u8], value: &[u8]) {
    reply.fill(0);
    reply
        .iter_mut()
        .zip(value)
        .for_each(|(to, from)| *to = *from);
}
