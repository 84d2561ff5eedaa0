// SPDX-License-Identifier: GPL-2.0

//! A peer of member 0 that a test drives by hand. It lays out its bytes without the codec.

use lnd_proto::{
    fabric::{Completion, Event, Fabric, Link, Request, Role, Shape, Target},
    wire::{Greeting, Incarnation, Reject},
    Error,
};

use super::{
    cluster::{nid, Cluster, STORE},
    port::{Loan, Port, Wire, BY_CONSUMER},
};

pub const CONNREQ: u8 = 0xc0;
pub const CONNACK: u8 = 0xc1;
pub const NOOP: u8 = 0xd0;
pub const IMMEDIATE: u8 = 0xd1;
pub const PUT_REQ: u8 = 0xd2;
pub const PUT_NAK: u8 = 0xd3;
pub const PUT_ACK: u8 = 0xd4;
pub const PUT_DONE: u8 = 0xd5;
pub const GET_REQ: u8 = 0xd6;
pub const GET_DONE: u8 = 0xd7;
pub const NO_HANDLE: [u8; 16] = [0xff; 16];

/// The raw peer's place among the NIDs.
pub const RAW: usize = 100;

/// The little-endian number of `len` bytes at `offset`.
pub fn field(message: &[u8], offset: usize, len: usize) -> u64 {
    let bytes = message[offset..offset + len].iter().rev();
    bytes.fold(0, |value, &byte| (value << 8) | u64::from(byte))
}

/// A message that is being laid out.
#[derive(Clone)]
pub struct Draft {
    pub bytes: Vec<u8>,
    is_big_endian: bool,
}

impl Draft {
    pub fn new(kind: u8, [from, to]: [Incarnation; 2], is_big_endian: bool) -> Self {
        let bytes = Vec::new();
        let start = Self {
            bytes,
            is_big_endian,
        }
        .number(4, 0x0be9_1b91)
        .number(2, 0x12);
        let start = start.bytes(&[kind, 0]).number(4, 0).number(4, 0);
        let ends = [from.nid.0, from.stamp, to.nid.0, to.stamp];
        ends.into_iter().fold(start, |it, word| it.number(8, word))
    }

    /// Overwrites a number, in the sender's order.
    pub fn set(mut self, offset: usize, len: usize, value: u64) -> Self {
        let place = &mut self.bytes[offset..offset + len];
        place.copy_from_slice(&value.to_le_bytes()[..len]);
        if self.is_big_endian {
            place.reverse();
        }
        self
    }

    /// Appends bytes, and corrects the length.
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend(bytes);
        match self.bytes.len() {
            len @ 12.. => self.set(8, 4, len as u64),
            _ => self,
        }
    }

    pub fn number(self, len: usize, value: u64) -> Self {
        let offset = self.bytes.len();
        self.bytes(&[0; 8][..len]).set(offset, len, value)
    }

    pub fn terms(self, depth: u16, fragments: u16) -> Self {
        self.number(2, depth.into())
            .number(2, fragments.into())
            .number(4, 4096)
    }

    /// An LNet header from the raw peer to member 0. `rest` starts at its offset 48.
    fn lnet(self, kind: u32, length: u32, handle: &[u8], rest: &[&[u8]]) -> Self {
        let nids = [nid(0).0, nid(RAW).0].map(u64::to_le_bytes).concat();
        let words = [12345, 12345, kind, length].map(u32::to_le_bytes).concat();
        let mut header = [&nids, &words, handle, &rest.concat()].concat();
        header.resize(72, 0);
        self.bytes(&header)
    }

    pub fn ack(self, handle: &[u8], bits: u64, accepted: u32) -> Self {
        self.lnet(
            0,
            0,
            handle,
            &[&bits.to_le_bytes(), &accepted.to_le_bytes()],
        )
    }

    /// A PUT to the store, which checks the pattern if `data` is the inverse of `bits`.
    pub fn put(self, handle: &[u8], bits: u64, data: u64, length: u32) -> Self {
        let rest = [bits, data, STORE.into()].map(u64::to_le_bytes).concat();
        self.lnet(1, length, handle, &[&rest])
    }

    pub fn get(self, handle: &[u8], portal: u32, bits: u64, wanted: u32) -> Self {
        let rest = [portal, 0, wanted].map(u32::to_le_bytes).concat();
        self.lnet(2, 0, handle, &[&bits.to_le_bytes(), &rest])
    }

    pub fn reply(self, handle: &[u8], length: u32) -> Self {
        self.lnet(3, length, handle, &[])
    }

    /// `fragments` are lengths and addresses.
    pub fn descriptor(self, key: u32, fragments: &[(u32, u64)]) -> Self {
        let start = self.number(4, key.into()).number(4, fragments.len() as u64);
        fragments.iter().fold(start, |it, &(length, address)| {
            it.number(4, length.into()).number(8, address)
        })
    }

    pub fn ending(self, cookie: &[u8], status: i32) -> Self {
        self.bytes(cookie).number(4, (status as u32).into())
    }

    pub fn with_checksum(self, has_signed_char: bool) -> Self {
        let mut sum = 0u32;
        for &byte in &self.bytes {
            let extension = if has_signed_char && byte >= 0x80 {
                0xffff_ff00
            } else {
                0
            };
            sum = sum.rotate_left(1).wrapping_add(extension | u32::from(byte));
        }
        self.set(12, 4, sum.max(1).into())
    }

    pub fn greeting(&self) -> Greeting {
        self.bytes[..].try_into().unwrap()
    }
}

const AMPLE: Shape = Shape {
    requests: 4096,
    messages: 4096,
    receives: 4096,
};

pub struct Raw {
    link: Option<Wire>,
    port: Port,
    /// Itself, then member 0.
    pub ends: [Incarnation; 2],
    pub is_big_endian: bool,
}

impl Raw {
    pub fn new(cluster: &Cluster) -> Self {
        let network = cluster.network.clone();
        let host = network.borrow_mut().add_host(nid(RAW).address());
        let port = Port { network, host };
        port.host().is_raw = true;
        let ends = [(RAW, 77), (0, cluster.members[0].stamp)];
        Self {
            link: None,
            port,
            ends: ends.map(|(index, stamp)| Incarnation {
                nid: nid(index),
                stamp,
            }),
            is_big_endian: false,
        }
    }

    /// One that has connected at queue depth 8.
    pub fn connected(cluster: &mut Cluster, fragments: u16) -> Self {
        let mut this = Self::new(cluster);
        this.dial(cluster, this.draft(CONNREQ).terms(8, fragments))
            .unwrap();
        this
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    pub fn link(&mut self) -> &mut Wire {
        self.link.as_mut().unwrap()
    }

    pub fn draft(&self, kind: u8) -> Draft {
        Draft::new(kind, self.ends, self.is_big_endian)
    }

    pub fn dial(&mut self, cluster: &mut Cluster, request: Draft) -> Result<Greeting, Reject> {
        let link = self
            .link
            .insert(self.port.dial(nid(0).address(), 0).unwrap());
        link.equip(AMPLE).unwrap();
        link.connect(&request.greeting()).unwrap();
        cluster.settle();
        match (link.next_event(), link.next_event()) {
            (_, Some(Event::Established(acceptance))) => Ok(acceptance),
            (_, Some(Event::Rejected(BY_CONSUMER, data))) => Err(Reject::decode(&data).unwrap()),
            other => panic!("{other:?}"),
        }
    }

    /// Waits for member 0 to dial.
    pub fn next_request(&mut self, cluster: &mut Cluster) -> Request<Wire> {
        cluster.run_until(|_| !self.port.host().requests.is_empty());
        self.port.next_request().unwrap()
    }

    pub fn accept(&mut self, cluster: &mut Cluster, acceptance: Draft) {
        let mut link = self.next_request(cluster).link;
        link.equip(AMPLE).unwrap();
        link.accept(&acceptance.greeting(), 0).unwrap();
        self.link = Some(link);
        cluster.settle();
    }

    /// Posts a message, and lets nothing happen yet.
    pub fn post(&mut self, Draft { bytes, .. }: Draft) {
        let fill = |cell: &mut [u8]| {
            cell[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        };
        self.link().send(None, fill).unwrap();
        self.link().post(|| true).unwrap();
    }

    /// Sends a message, and returns the answers.
    pub fn send(&mut self, cluster: &mut Cluster, message: Draft) -> Vec<Vec<u8>> {
        self.post(message);
        self.receive(cluster)
    }

    /// What member 0 sends before the clock moves.
    pub fn receive(&mut self, cluster: &mut Cluster) -> Vec<Vec<u8>> {
        cluster.settle();
        let mut messages = Vec::new();
        while !self.link().end().completions.is_empty() {
            let _: Result<(), Error> = self.link().poll(|completion| {
                if let Completion::Received(bytes) = completion {
                    messages.push(bytes.to_vec());
                }
                Ok(())
            });
        }
        messages
    }

    pub fn is_disconnected(&mut self) -> bool {
        let end = self.link().end();
        end.events.iter().any(|it| matches!(it, Event::Ended(_)))
    }

    /// Opens `len` zeros to member 0.
    pub fn sink(&mut self, len: u32) -> (Loan, Target) {
        let len = len as usize;
        self.link().lend(vec![0; len], 0..len, Role::Sink).unwrap()
    }

    pub fn contents(&mut self, sink: Target) -> Vec<u8> {
        self.link().end().regions[&sink.key].buffer.clone()
    }

    /// Writes `data` to the sink whose descriptor starts `descriptor`.
    pub fn write(&mut self, descriptor: &[u8], data: Vec<u8>) {
        let (key, address) = (field(descriptor, 0, 4) as u32, field(descriptor, 12, 8));
        let len = data.len();
        let (source, _) = self.link().lend(data, 0..len, Role::Source).unwrap();
        let to = Target { key, address };
        self.link().write(&source, 0..len as u32, to).unwrap();
    }
}
